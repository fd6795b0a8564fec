# Each alert has an entry in the runbook of docs/monitoring.md, and a case in alerts.test.yml.
# Every hub reports the same queue, so `max` stands for any one of them.

groups:
  - name: fleet
    rules:
      - alert: FleetHubDown
        expr: up{job="fleet-hub"} == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The hub at {{ $labels.instance }} cannot be scraped."

      # Not if it was drained first; nor with no hub, when every host would seem silent.
      - alert: FleetHostSilent
        expr: |
          up{job="fleet-hosts"} == 0
            unless on (instance)
              label_replace(max by (host) (fleet_host_drained), "instance", "$1", "host", "(.+)")
            unless on () max(up{job="fleet-hub"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has gone silent."

      - alert: FleetDeviceQuarantined
        expr: max by (instance, device) (fleet_device_state{state="quarantined"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is quarantined."

      - alert: FleetJobUnservable
        expr: max by (request) (fleet_queue_unservable_jobs) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No host can run the jobs that ask for {{ $labels.request }}."

      - alert: FleetQueueLong
        expr: |
          max by (request) (fleet_queue_oldest_wait_seconds) > 30 * 60
            unless max by (request) (fleet_queue_unservable_jobs) == max by (request) (fleet_queue_jobs)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A job has waited {{ $value | humanizeDuration }} for {{ $labels.request }}."

      - alert: FleetHaltForgotten
        expr: max by (instance) (fleet_halt_oldest_seconds) > 60 * 60
        labels: {severity: warning}
        annotations:
          summary: "A job on {{ $labels.instance }} has been halted for {{ $value | humanizeDuration }}."

      # One image pull makes a steep line, so the forecast counts only on a disk that is fairly full.
      - alert: FleetDiskFilling
        expr: |
          max by (instance, disk) (
            fleet_disk_available_bytes / fleet_disk_size_bytes < 0.1
              or fleet_disk_available_bytes / fleet_disk_size_bytes < 0.3
                and predict_linear(fleet_disk_available_bytes[2h], 6 * 3600) < 0
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.disk }} disk of {{ $labels.instance }} has {{ $value | humanizePercentage }} left."

      - alert: FleetGitHubRunnerOld
        expr: max by (instance) (fleet_runner_outdated_seconds) > 20 * 86400
        labels: {severity: warning}
        annotations:
          summary: "GitHub's 30-day limit for the runner on {{ $labels.instance }} is near or past."

      - alert: FleetGitHubMiscounts
        expr: sum by (profile) (increase(fleet_github_mismatches_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "GitHub assigned a job to {{ $labels.profile }} and did not count it."

      # A job whose host has vanished is counted by the hub, and all others by their hosts.
      - record: fleet:infrastructure_failures:increase30m
        expr: |
          sum(
            increase(fleet_jobs_total{cause=~"device_fault|image_pull|disk|host_lost"}[30m])
              or increase(fleet_lost_jobs_total[30m])
          )

      - alert: FleetInfrastructureFailures
        expr: |
          fleet:infrastructure_failures:increase30m >= 3
            unless fleet:infrastructure_failures:increase30m < 0.05 * sum(increase(fleet_jobs_total[30m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | printf "%.0f" }} jobs failed in 30 minutes through no fault of their own.'
