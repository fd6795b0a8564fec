# Run with `promtool test rules alerts.test.yml`. Each case has series that must not fire, too.

rule_files: [alerts.yml]

tests:
  - name: a hub that is down is one alert, and not one for each host
    interval: 1m
    input_series:
      - {series: 'up{job="fleet-hub", instance="hub"}', values: 0x10}
      - {series: 'up{job="fleet-hosts", instance="a"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: FleetHubDown}
      - {eval_time: 10m, alertname: FleetHostSilent}
      - eval_time: 10m
        alertname: FleetHubDown
        exp_alerts:
          - exp_labels: {severity: critical, job: fleet-hub, instance: hub}
            exp_annotations: {summary: The hub at hub cannot be scraped.}

  - name: a silent host, but not one that restarted or was drained
    interval: 1m
    input_series:
      - {series: 'up{job="fleet-hub", instance="hub"}', values: 1x10}
      - {series: 'up{job="fleet-hosts", instance="silent"}', values: 1 0x9}
      - {series: 'up{job="fleet-hosts", instance="restarted"}', values: 1x7 0x2}
      - {series: 'up{job="fleet-hosts", instance="drained"}', values: 0x10}
      - {series: 'fleet_host_drained{instance="hub", host="drained"}', values: 1x10}
      - {series: 'fleet_host_drained{instance="hub2", host="drained"}', values: 1x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: FleetHostSilent
        exp_alerts:
          - exp_labels: {severity: critical, job: fleet-hosts, instance: silent}
            exp_annotations: {summary: silent has gone silent.}

  - name: a quarantined device
    interval: 1m
    input_series:
      - {series: 'fleet_device_state{instance="a", device="amd-13", state="quarantined"}', values: 1x10}
      - {series: 'fleet_device_state{instance="a", device="amd-23", state="quarantined"}', values: 0x10}
      - {series: 'fleet_device_state{instance="a", device="amd-23", state="free"}', values: 1x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: FleetDeviceQuarantined
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: amd-13}
            exp_annotations: {summary: amd-13 on a is quarantined.}

  - name: a job that no host can run is not also a long queue
    interval: 1m
    input_series:
      - {series: 'fleet_queue_jobs{request="tpu-v9"}', values: 2x60}
      - {series: 'fleet_queue_unservable_jobs{request="tpu-v9"}', values: 2x60}
      - {series: 'fleet_queue_oldest_wait_seconds{request="tpu-v9"}', values: 0+60x60}
      - {series: 'fleet_queue_jobs{request="gpu-x8"}', values: 5x60}
      - {series: 'fleet_queue_unservable_jobs{request="gpu-x8"}', values: 0x60}
      - {series: 'fleet_queue_oldest_wait_seconds{request="gpu-x8"}', values: 0+60x60}
      - {series: 'fleet_queue_oldest_wait_seconds{request="gpu"}', values: 600x60}
    alert_rule_test:
      - {eval_time: 35m, alertname: FleetQueueLong}
      - eval_time: 45m
        alertname: FleetJobUnservable
        exp_alerts:
          - exp_labels: {severity: warning, request: tpu-v9}
            exp_annotations: {summary: No host can run the jobs that ask for tpu-v9.}
      - eval_time: 45m
        alertname: FleetQueueLong
        exp_alerts:
          - exp_labels: {severity: warning, request: gpu-x8}
            exp_annotations: {summary: A job has waited 45m 0s for gpu-x8.}

  - name: a forgotten halt
    interval: 1m
    input_series:
      - {series: 'fleet_halt_oldest_seconds{instance="a"}', values: 0+60x70}
      - {series: 'fleet_halt_oldest_seconds{instance="b"}', values: 0+60x35 0+60x35}
    alert_rule_test:
      - eval_time: 70m
        alertname: FleetHaltForgotten
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: A job on a has been halted for 1h 10m 0s.}

  - name: a disk that is nearly full or soon will be, but not a roomy or a steady one
    interval: 1m
    input_series:
      - {series: 'fleet_disk_available_bytes{instance="full", disk="state"}', values: 50x60}
      - {series: 'fleet_disk_available_bytes{instance="filling", disk="state"}', values: 260-1x60}
      - {series: 'fleet_disk_available_bytes{instance="roomy", disk="state"}', values: 900-5x60}
      - {series: 'fleet_disk_available_bytes{instance="steady", disk="state"}', values: 200x60}
      - {series: 'fleet_disk_size_bytes{instance="full", disk="state"}', values: 1000x60}
      - {series: 'fleet_disk_size_bytes{instance="filling", disk="state"}', values: 1000x60}
      - {series: 'fleet_disk_size_bytes{instance="roomy", disk="state"}', values: 1000x60}
      - {series: 'fleet_disk_size_bytes{instance="steady", disk="state"}', values: 1000x60}
    alert_rule_test:
      - eval_time: 60m
        alertname: FleetDiskFilling
        exp_alerts:
          - exp_labels: {severity: warning, instance: full, disk: state}
            exp_annotations: {summary: The state disk of full has 5% left.}
          - exp_labels: {severity: warning, instance: filling, disk: state}
            exp_annotations: {summary: The state disk of filling has 20% left.}

  - name: failures of the infrastructure, but not of steps
    interval: 1m
    input_series:
      - {series: 'fleet_jobs_total{instance="a", cause="step"}', values: 0+1x60}
      - {series: 'fleet_jobs_total{instance="a", cause="image_pull"}', values: 0x40 3x20}
      - {series: 'fleet_lost_jobs_total{instance="hub"}', values: 0x40 2x20}
    alert_rule_test:
      - {eval_time: 40m, alertname: FleetInfrastructureFailures}
      - eval_time: 60m
        alertname: FleetInfrastructureFailures
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 5 jobs failed in 30 minutes through no fault of their own.}

  - name: a few failures among very many jobs
    interval: 1m
    input_series:
      - {series: 'fleet_jobs_total{instance="a", cause=""}', values: 0+100x60}
      - {series: 'fleet_jobs_total{instance="a", cause="image_pull"}', values: 0x40 5x20}
    alert_rule_test:
      - {eval_time: 60m, alertname: FleetInfrastructureFailures}

  - name: a runner near GitHub's limit, and statistics that miss a job
    interval: 1m
    input_series:
      - {series: 'fleet_runner_outdated_seconds{instance="old"}', values: 1814400x10}
      - {series: 'fleet_runner_outdated_seconds{instance="recent"}', values: 600000x10}
      - {series: 'fleet_github_mismatches_total{profile="w7900"}', values: 0x5 1x5}
      - {series: 'fleet_github_mismatches_total{profile="h100"}', values: 3x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: FleetGitHubRunnerOld
        exp_alerts:
          - exp_labels: {severity: warning, instance: old}
            exp_annotations: {summary: GitHub's 30-day limit for the runner on old is near or past.}
      - eval_time: 10m
        alertname: FleetGitHubMiscounts
        exp_alerts:
          - exp_labels: {severity: warning, profile: w7900}
            exp_annotations: {summary: GitHub assigned a job to w7900 and did not count it.}
