# Installs or upgrades every host in the group `fleet`, from the checkout that this file is in.
#
#   FLEET_JOIN_TOKEN=$(agent token join --uses 20) \
#     ansible-playbook -i inventory deploy/playbook.yml -e fleet_hub=https://hub.example:8443
#
# Optional, for the play or for a host: fleet_hub, fleet_ca_file, fleet_labels (a list),
# fleet_source (a git URL to install instead), and fleet_options (a list, for install.sh).
- name: Install Fleet Agent
  hosts: fleet
  become: true
  gather_facts: false
  vars:
    join_token: "{{ lookup('ansible.builtin.env', 'FLEET_JOIN_TOKEN') }}"
    sources: [agent, systemd, deploy/install.sh, deploy/job.Dockerfile, pyproject.toml, constraints.txt, README.md]

  tasks:
    - name: Make a folder for the sources
      ansible.builtin.tempfile: {state: directory, prefix: fleet-agent.}
      register: folder
      changed_when: false

    - name: Install, and clean up
      block:
        - name: Pack the sources
          ansible.builtin.shell: tar --create --gzip --exclude __pycache__ {{ sources | join(' ') }} | base64
          args: {chdir: "{{ playbook_dir }}/.."}
          delegate_to: localhost
          become: false
          run_once: true
          register: archive
          no_log: true # it is long
          changed_when: false

        - name: Unpack them
          ansible.builtin.shell: base64 --decode | tar --extract --gzip --no-same-owner
          args: {chdir: "{{ folder.path }}", stdin: "{{ archive.stdout }}"}
          no_log: true
          changed_when: false

        - name: Copy the hub's certificate
          ansible.builtin.copy: {src: "{{ fleet_ca_file }}", dest: "{{ folder.path }}/ca.pem", mode: "0644"}
          when: fleet_ca_file is defined
          changed_when: false

        - name: Copy the join token
          ansible.builtin.copy: {content: "{{ join_token }}", dest: "{{ folder.path }}/token", mode: "0600"}
          when: fleet_hub is defined
          no_log: true
          changed_when: false

        - name: Run install.sh
          ansible.builtin.command:
            chdir: "{{ folder.path }}"
            argv: >-
              {{ ['bash', 'deploy/install.sh']
                 + (['--join', fleet_hub, '--token-file', 'token'] if fleet_hub is defined else [])
                 + (['--ca-file', 'ca.pem'] if fleet_ca_file is defined else [])
                 + (['--labels', fleet_labels | join(',')] if fleet_labels is defined else [])
                 + (['--from', fleet_source] if fleet_source is defined else [])
                 + fleet_options | default([]) }}
          register: installed
          changed_when: "'is up to date' not in installed.stdout"

      always:
        - name: Remove the sources and the token
          ansible.builtin.file: {path: "{{ folder.path }}", state: absent}
          changed_when: false
