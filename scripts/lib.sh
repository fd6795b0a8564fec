# shellcheck shell=bash
# What the scripts in this folder share.

set -euo pipefail

# shellcheck disable=SC2034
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
        have sudo || die "this needs root, and sudo is not installed. Run it as root."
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

apt_update() {
    have apt-get || die "this needs Debian or Ubuntu, or else everything in docs/contributing.md."
    # One broken third-party repository need not stop us: a missing package is reported later.
    as_root apt-get update -qq >&2 || true
}

apt_install() {
    say "Installing with apt: $*"
    apt_update
    # Remove nothing, such as another Docker, and start none of the packages' services.
    as_root env DEBIAN_FRONTEND=noninteractive SYSTEMD_OFFLINE=1 apt-get install -qq \
        --no-remove --no-install-recommends -o DPkg::Lock::Timeout=120 "$@" >/dev/null
}

# apt_unpack PACKAGE FOLDER: a package's files, without installing it.
apt_unpack() (
    say "Downloading with apt, without installing it: $1"
    apt_update
    download=$(mktemp -d)
    trap 'rm -rf "$download"' EXIT
    (cd "$download" && apt-get download -qq -o APT::Sandbox::User=root "$1" >&2)
    dpkg-deb --extract "$download"/*.deb "$2"
)

# need PROGRAM[:PACKAGE]...: installs the package of each program that is missing.
need() {
    local item missing=()
    for item; do
        have "${item%:*}" || missing+=("${item#*:}")
    done
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

# conda_install PROGRAM PACKAGE: into .cache/PACKAGE, for a program that Debian does not have.
conda_install() {
    have "$1" || [[ -x $repo/.cache/$2/bin/$1 ]] && return
    have micromamba || die "this needs $1. Put it, or micromamba to fetch it, on PATH."
    say "Installing with micromamba, in .cache/$2: $2 from conda-forge"
    micromamba create --quiet --yes --prefix "$repo/.cache/$2" --override-channels \
        --channel conda-forge "$2"
}

need_docker() {
    if ! have dockerd && [[ -e /snap/bin/docker ]]; then
        die "Docker's snap cannot run a private engine. Replace it with docker.io or docker-ce."
    fi
    need dockerd:docker.io iptables ip:iproute2
    need docker:docker-cli # a package of its own since Debian 13
}

# import_image NAME SHELL [OPTION...]: makes an image of the output of scripts/rootfs.
import_image() {
    docker import --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
        --change "CMD [\"$2\"]" "${@:3}" - "$1" >/dev/null
}
