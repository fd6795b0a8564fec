# Scrapes a hub, and through it every host. docs/monitoring.md says how to set it up.
# Replace hub:8443, in both places, with a name that is on your hub's certificate.

global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: fleet-hub
    scheme: https
    metrics_path: /v1/metrics
    # From `agent token create prometheus --role metrics`.
    authorization: &token {credentials_file: /run/secrets/metrics_token}
    # Make this {} if the hub's certificate is from a public authority.
    tls_config: &tls {ca_file: /run/secrets/ca}
    static_configs:
      - targets: ["hub:8443"]

  - job_name: fleet-hosts
    scheme: https
    authorization: *token
    tls_config: *tls
    sample_limit: 10000
    http_sd_configs:
      - url: https://hub:8443/v1/metrics/targets
        refresh_interval: 30s
        authorization: *token
        tls_config: *tls
