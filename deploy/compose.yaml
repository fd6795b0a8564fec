# A hub with PostgreSQL, Prometheus and Grafana. First run ./compose-init.sh NAME, which fills site/.
# Only the hub and Grafana are published, both over TLS.
name: fleet

x-service: &service
  restart: unless-stopped
  security_opt: [no-new-privileges:true]
  logging: {driver: local}

services:
  hub:
    <<: *service
    image: localhost/fleet-hub
    build: {context: .., dockerfile: deploy/hub.Dockerfile}
    pull_policy: never
    environment:
      FLEET_CONFIG: /etc/fleet-hub/config.toml
      FLEET_HUB__TLS_CERT: /run/secrets/tls.pem
    secrets: [database, secrets.key, tls.key, tls.pem]
    volumes: [hub:/var/lib/fleet-hub, ./site/hub:/etc/fleet-hub:ro]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    ports: ["8443:8443"]
    networks: [default, database]
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    <<: *service
    image: postgres:17
    environment:
      POSTGRES_USER: fleet
      POSTGRES_PASSWORD_FILE: /run/secrets/postgres_password
    secrets: [postgres_password]
    volumes: [postgres:/var/lib/postgresql/data]
    networks: [database]
    healthcheck:
      # By TCP, since the server that sets a new database up listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=fleet]
      interval: 5s
      start_period: 60s

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    secrets: [metrics_token, ca]
    volumes: [prometheus:/prometheus, ./prometheus:/etc/prometheus:ro]
    cap_drop: [ALL]

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana_password
      GF_SECURITY_SECRET_KEY__FILE: /run/secrets/grafana_secret
      GF_SECURITY_COOKIE_SECURE: "true"
      GF_SERVER_PROTOCOL: https
      GF_SERVER_CERT_FILE: /run/secrets/grafana.pem
      GF_SERVER_CERT_KEY: /run/secrets/grafana.key
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    secrets: [grafana_password, grafana_secret, grafana.key, grafana.pem]
    volumes:
      - grafana:/var/lib/grafana
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/var/lib/grafana/dashboards:ro
    cap_drop: [ALL]
    ports: ["3000:3000"]

networks:
  database: {internal: true}

volumes: {hub: {}, postgres: {}, prometheus: {}, grafana: {}}

secrets:
  database: {file: site/database}
  postgres_password: {file: site/postgres_password}
  secrets.key: {file: site/secrets.key}
  tls.key: {file: site/hub.key}
  tls.pem: {file: site/hub.pem}
  ca: {file: site/hub.pem}
  metrics_token: {file: site/metrics_token}
  grafana_password: {file: site/grafana_password}
  grafana_secret: {file: site/grafana_secret}
  grafana.key: {file: site/grafana.key}
  grafana.pem: {file: site/grafana.pem}
