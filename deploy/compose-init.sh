#!/usr/bin/env bash
# Usage: deploy/compose-init.sh NAME
#
# Makes the passwords, keys and settings that compose.yaml needs, in deploy/site, and keeps those
# that are there. NAME is this machine's name or IPv4 address, as hosts will reach it.

set -euo pipefail

if [[ $# != 1 || ! $1 =~ ^[[:alnum:]][[:alnum:].-]*$ ]]; then
    echo "Usage: $0 NAME, where NAME is like hub.example, with no scheme or port." >&2
    exit 2
fi
name=$1

# keep FILE COMMAND...: its output becomes FILE, unless there is one.
keep() {
    [[ -s $1 ]] && return
    "${@:2}" >"$1.partial"
    mv "$1.partial" "$1"
}

fernet_key() { openssl rand -base64 32 | tr '+/' '-_'; }

# Each is its own authority and can sign no other, so Grafana's key cannot pass for the hub's.
certify() {
    local kind=DNS
    [[ ! $name =~ ^[0-9.]+$ ]] || kind=IP
    keep "$1.key" openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256
    keep "$1.pem" openssl req -x509 -config /dev/null -key "$1.key" -days 3650 -subj "/CN=$1" \
        -addext "subjectAltName=$kind:$name,DNS:$1" -addext basicConstraints=critical,CA:FALSE
}

# The folder keeps other users out. Its files are mounted one by one, for each container's own user.
umask 022
site=$(dirname "$0")/site
install -d -m 700 "$site"
cd "$site"
mkdir -p hub
keep .gitignore echo '*'
keep hub/config.toml printf '[hub]\npublic_url = "https://%s:8443"\n' "$name"
for secret in postgres_password grafana_password grafana_secret; do
    keep "$secret" openssl rand -hex 24
done
keep database echo "postgresql://fleet:$(<postgres_password)@postgres/fleet"
keep secrets.key fernet_key
certify hub
certify grafana
touch metrics_token

cat <<END
Next, in the folder of compose.yaml:
  docker compose up --build --wait
  docker compose exec -T hub agent token create prometheus --role metrics >site/metrics_token
Hosts join https://$name:8443 with --ca-file site/hub.pem.
Grafana is at https://$name:3000, as admin with the password in site/grafana_password.
END
