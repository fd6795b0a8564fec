# A hub alone. Build it from the repository's root: docker build -f deploy/hub.Dockerfile .

ARG BASE=python:3.12-slim
FROM $BASE

RUN command -v git || { apt-get update && apt-get install --yes --no-install-recommends git; }

COPY pyproject.toml constraints.txt README.md /source/
COPY agent /source/agent
COPY systemd /source/systemd
COPY deploy/job.Dockerfile /source/deploy/
RUN python3 -m venv /opt/fleet-agent \
    && /opt/fleet-agent/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source \
    && useradd --uid 8443 --user-group --no-create-home fleet-hub \
    && install -d -m 700 -o fleet-hub -g fleet-hub /var/lib/fleet-hub

USER 8443
ENV PATH=/opt/fleet-agent/bin:$PATH \
    CREDENTIALS_DIRECTORY=/run/secrets \
    FLEET_STATE_DIR=/var/lib/fleet-hub \
    FLEET_HUB__LISTEN=0.0.0.0:8443 \
    FLEET_METRICS__LISTEN=127.0.0.1:9464
VOLUME /var/lib/fleet-hub
EXPOSE 8443
HEALTHCHECK --interval=5s --start-period=60s \
    CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:9464/readyz')"]
CMD ["agent", "hub"]
