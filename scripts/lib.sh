# shellcheck shell=bash
# What the scripts in this folder share.

set -euo pipefail

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PATH=$PATH:/usr/sbin:/sbin

say() { echo "==> $*" >&2; }

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

have() { command -v "$1" >/dev/null; }

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        have sudo || die "'$1' needs root, and sudo is not installed. Run this as root."
        sudo "$@"
    fi
}

# wait_until SECONDS COMMAND...: fails if COMMAND has not succeeded by then.
wait_until() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.05
    done
}

apt_update() { as_root apt-get update -qq >&2; }

apt_install() {
    have apt-get || die "this is not Debian or Ubuntu. Install these, then try again: $*"
    say "Installing with apt: $*"
    apt_update
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends -o DPkg::Lock::Timeout=120 "$@" >&2
}

# need PROGRAM[:PACKAGE]...: installs the package of each program that is missing.
need() {
    local item missing=()
    for item; do
        have "${item%:*}" || missing+=("${item#*:}")
    done
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

need_docker() {
    if ! have dockerd; then
        # Debian's engine would displace a client that came from somewhere else.
        if have docker && dpkg -S "$(command -v docker)" 2>/dev/null | grep -qvE '^docker-cli:'; then
            local client
            client=$(dpkg -S "$(command -v docker)")
            die "${client%%:*} is installed without an engine (dockerd). Install its engine."
        fi
        need dockerd:docker.io iptables
    fi
    need docker:docker-cli
}
