apiVersion: 1
providers:
  - name: Fleet Agent
    folder: Fleet Agent
    type: file
    options: {path: /var/lib/grafana/dashboards}
