#!/usr/bin/env bash
# Installs, upgrades or removes Fleet Agent. It is safe to run again, and beside running jobs.

set -euo pipefail
umask 022
export HOME=${HOME:-~root} PATH=$PATH:/usr/sbin:/sbin PIP_DISABLE_PIP_VERSION_CHECK=1

usage() {
    cat <<'END'
Usage: install.sh [host] [OPTION...]     install or upgrade a host's daemon
       install.sh hub [--from SOURCE]    install or upgrade a hub alone
       install.sh uninstall [--purge]    --purge also deletes settings, logs and artifacts

  --from SOURCE        a checkout, a wheel, or a git URL with an optional #REF
                       [default: the checkout that this script is in]
  --join URL           the hub to join; without one, the host has a hub of its own
  --token-file FILE    the join token; - is standard input [default: $FLEET_JOIN_TOKEN]
  --ca-file FILE       the certificate of the hub's own authority
  --labels A,B         sets host.labels
  --job-base IMAGE     builds the job image anew, on this Debian or Ubuntu image
  --job-packages LIST  builds it anew, with these in place of the compiler and other extras
  --no-job-image       builds none

PYTHON names the interpreter to use, and pip's own variables say where libraries come from.
END
}

prefix=/opt/fleet-agent
link=/usr/local/bin/agent
units=/etc/systemd/system
job_image=localhost/fleet-job # no public registry can have this name
script=$(realpath "${BASH_SOURCE[0]:-/dev/null}")
own_checkout=${script%/deploy/install.sh} # no folder at all, for a copy that runs from elsewhere

say() { echo "==> $*"; }
have() { command -v "$1" >/dev/null; }
digest() { sha256sum | cut -c-16; }

die() {
    echo "install.sh: $*" >&2
    exit 2
}

parse() {
    action=host source=$own_checkout token=${FLEET_JOIN_TOKEN-} build_options=()
    unset FLEET_JOIN_TOKEN hub_url ca_file labels no_job_image purge
    while (($#)); do
        [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
        case $1 in
            host | hub | uninstall) action=$1 ;;
            --no-job-image) no_job_image=1 ;;
            --purge) purge=1 ;;
            -h | --help) usage && exit ;;
            --from | --join | --token-file | --ca-file | --labels | --job-base | --job-packages)
                (($# > 1)) || die "$1 needs a value. See --help."
                take "$1" "$2"
                shift
                ;;
            fleet_*) die "a token on a command line is visible to every user. Use --token-file." ;;
            *) die "there is no option '$1'. See --help." ;;
        esac
        shift
    done
    [[ ! -v purge || $action == uninstall ]] || die "--purge goes with uninstall."
    [[ -v hub_url || -z $token ]] || die "there is a token, but no hub. Add --join URL."
}

take() {
    [[ $1 != --*-file || $2 == - || -r $2 ]] || die "$1: cannot read that file."
    case $1 in
        --from) source=$2 ;;
        --join) hub_url=${2%/} ;;
        --token-file) token=$(cat -- "$2") ;;
        --ca-file) ca_file=$2 ;;
        --labels) labels=$2 ;;
        --job-base) build_options+=(--build-arg "BASE=$2") ;;
        --job-packages) build_options+=(--build-arg "PACKAGES=$2") ;;
    esac
}

apt_install() {
    have apt-get || die "install $*, then run this again."
    say "Installing with apt: $*"
    # A machine that has just booted is often updating itself.
    apt-get update -qq || true
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-remove -o DPkg::Lock::Timeout=600 "$@"
}

# need PROGRAM[:PACKAGE]...
need() {
    local item missing=()
    for item; do
        have "${item%:*}" || missing+=("${item#*:}")
    done
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

# Not from PATH, where one in a home folder may come first, which the hub's sandbox would hide.
find_python() {
    local candidates=(/usr/bin/python3 /usr/{,local/}bin/python3.{14,13,12,11})
    [[ ! -v PYTHON ]] || candidates=("$PYTHON")
    for python in "${candidates[@]}"; do
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && return
    done
    return 1
}

need_python() {
    [[ -v PYTHON ]] || find_python || need python3
    [[ -v PYTHON ]] || find_python || apt_install python3.11 # Ubuntu 22.04
    find_python || die "this needs Python 3.11 or later. Set PYTHON to the path of one."
    "$python" -c 'import ensurepip' 2>/dev/null || apt_install "$(basename "$python")-venv"
}

# Leaves $source a wheel or a folder.
fetch_source() {
    if [[ $source == *://* || $source == *@*:* ]]; then
        local url=${source#git+} ref=HEAD
        [[ $url != *'#'* ]] || ref=${url##*#} url=${url%#*}
        source=$scratch/source
        git init --quiet "$source"
        git -C "$source" fetch --quiet --depth 1 -- "$url" "$ref" ||
            die "cannot fetch '$ref' from the repository that --from names."
        git -C "$source" checkout --quiet FETCH_HEAD
    fi
    [[ -f $source && $source == *.whl || -f $source/systemd/$service.service ]] ||
        die "$source is no wheel or checkout of Fleet Agent. Name one, or a git URL, with --from."
    source=$(realpath "$source")
}

source_content() (
    [[ -d $source ]] || exec cat "$source"
    cd "$source"
    find agent systemd deploy/job.Dockerfile pyproject.toml constraints.txt \
        -type f -not -name '*.pyc' -print0 | LC_ALL=C sort -z | xargs -0 sha256sum
)

# A release is named by its content and never changes: workers go on importing from theirs.
install_release() {
    local pins=()
    release=$prefix/releases/$({
        "$python" -c 'import sys; print(sys.version_info[:2])'
        source_content
    } | digest)
    shared=$release/share/fleet-agent
    [[ ! -e $release/complete ]] || return 0
    say "Installing in $release"
    [[ ! -d $source ]] || pins=(--constraint "$source/constraints.txt")
    "$python" -m venv --clear "$release"
    "$release/bin/pip" install --quiet "${pins[@]}" "$source" ||
        die "pip failed. Nothing that runs has been changed."
    sync --file-system "$release"
    touch "$release/complete"
}

# setting SECTION KEY [VALUE]: prints it, or sets it and keeps the file's comments.
setting() {
    "$release/bin/python" -I - "$config" "$@" <<'END'
import pathlib, sys, tomlkit
file, section, key, *value = sys.argv[1:]
document = tomlkit.parse(pathlib.Path(file).read_text("utf-8-sig"))
if value:
    words = value[0].replace(",", " ").split()
    document.setdefault(section, {})[key] = words if key == "labels" else value[0]
    pathlib.Path(file).write_text(tomlkit.dumps(document))
else:
    print(document.get(section, {}).get(key, ""))
END
}

prepare_settings() {
    [[ -e $config ]] || echo "state_dir = \"/var/lib/$service\"" | install -Dm644 /dev/stdin "$config"
    "$release/bin/python" -I - "$config" <<'END' || die "mend that, then run this again."
import pathlib, sys
from agent.config import UsageError, load_settings
try:
    load_settings(pathlib.Path(sys.argv[1]))
except UsageError as error:
    sys.exit(error)
END
}

# A start-up script runs at every boot, long after its token was spent.
join_hub() {
    local options=(--config "$config") answer="there is no token. Use --token-file." was
    was=$(setting hub url)
    if [[ -v ca_file ]]; then
        local copy=/etc/$service/ca.pem
        cmp -s "$ca_file" "$copy" || install -m644 "$ca_file" "$copy"
        options+=(--ca-file "$copy")
    fi
    if [[ $token ]] && answer=$("$release/bin/agent" join "$hub_url" "${options[@]}" <<<"$token" 2>&1); then
        say "Joined $hub_url"
    elif [[ $was == "$hub_url" && -s $(setting hub token_file) ]]; then
        say "Already a host of $hub_url${token:+, and the token was not used: $answer}"
    else
        die "cannot join $hub_url: $answer"
    fi
}

build_job_image() {
    local default
    default=$(setting containers default_image)
    if ((${#build_options[@]} == 0)); then
        [[ ${default:-$job_image} == "$job_image" ]] || return 0
    fi
    systemctl start docker.service 2>/dev/null || true # the engine may be another unit's
    if ((${#build_options[@]})) || ! docker image inspect "$job_image" &>/dev/null; then
        say "Building the job image, $job_image"
        docker build --quiet --tag "$job_image" "${build_options[@]}" - <"$shared/job.Dockerfile" ||
            die "cannot build the job image. Try --job-base, or --no-job-image."
    fi
    [[ $default == "$job_image" ]] || setting containers default_image "$job_image"
}

point_at() {
    ln -sfn "$1" "$prefix/next"
    mv -T "$prefix/next" "$prefix/current"
}

# Restarts the service if anything that it runs on has changed, and goes back if that fails.
activate() {
    local unit=$units/$service.service stamp=$prefix/$service.started wanted before
    wanted=$({
        echo "$release"
        find "/etc/$service" -type f -exec sha256sum {} + | sort
    } | digest)
    before=$(readlink "$prefix/current") || true
    [[ ! -e $unit ]] || cp "$unit" "$scratch/unit"
    point_at "$release"
    install -m644 "$shared/$service.service" "$unit"
    systemctl enable --quiet "$service" # which also has systemd read the unit
    if systemctl is-active --quiet "$service" && [[ $(cat "$stamp" 2>&1) == "$wanted" ]]; then
        say "$service is up to date"
    elif say "Restarting $service" && systemctl restart "$service"; then
        install -m600 /dev/stdin "$stamp" <<<"$wanted"
    else
        journalctl --unit "$service" --lines 20 --no-pager >&2
        [[ $before && $before != "$release" ]] || die "$service does not start."
        point_at "$before"
        [[ ! -e $scratch/unit ]] || cp "$scratch/unit" "$unit"
        systemctl daemon-reload
        systemctl restart "$service" || die "$service does not start, nor does the earlier release."
        die "$service does not start, so the earlier release is running again."
    fi
    if [[ ! -e $link || $(readlink "$link") == "$prefix"/* ]]; then
        ln -sfn "$prefix/current/bin/agent" "$link"
    else
        say "$link is another program's, so the command is $prefix/current/bin/agent"
    fi
}

# Each process has its release's Python in its command line. The [/] keeps grep from finding itself.
remove_unused_releases() {
    local old
    for old in "$prefix"/releases/*; do
        [[ $old == "$release" ]] || grep -qs "${old}[/]bin" /proc/[0-9]*/cmdline || rm -rf "$old"
    done
}

install_service() {
    service=$1 config=/etc/$1/config.toml
    need git
    need_python
    fetch_source
    install_release
    prepare_settings
}

install_host() {
    need docker:docker.io iptables
    [[ -S /run/dbus/system_bus_socket ]] || need dbus-daemon:dbus
    install_service fleet-agent
    groupadd --system --force fleet-agent
    [[ ! -v labels ]] || setting host labels "$labels"
    [[ ! -v hub_url ]] || join_hub
    [[ -v no_job_image ]] || build_job_image
    activate
    remove_unused_releases
    say "agent doctor"
    "$release/bin/agent" doctor --config "$config"
}

install_hub() {
    install_service fleet-hub
    activate
    remove_unused_releases
    say "Next, for each host: agent token join --config $config"
}

# The daemon is stopped first, so that no job can arrive between the look and the removal.
stop_idle_daemon() {
    systemctl stop fleet-agent
    for _ in {1..20}; do
        [[ $(systemctl list-units --plain --no-legend 'fleet-agent-jobs-*.scope') ]] || return 0
        sleep 0.1
    done
    systemctl start fleet-agent
    die "jobs are running here. Run 'agent drain --wait' first."
}

uninstall() {
    [[ ! -e $units/fleet-agent.service ]] || stop_idle_daemon
    for service in fleet-agent fleet-hub; do
        [[ ! -e $units/$service.service ]] || systemctl disable --quiet --now "$service"
        rm -f "$units/$service.service"
    done
    systemctl daemon-reload
    [[ $(readlink "$link") != "$prefix"/* ]] || rm "$link"
    rm -rf "$prefix"
    if [[ -v purge ]]; then
        rm -rf --one-file-system {/etc,/var/lib}/fleet-{agent,hub} /var/lib/private/fleet-hub \
            "$units"/fleet-{agent,hub}.service.d
        ! getent group fleet-agent >/dev/null || groupdel fleet-agent
        docker rmi "$job_image" &>/dev/null || true
        say "Removed, with its settings and its data"
    else
        say "Removed. Settings and data stay in /etc and /var/lib, until --purge"
    fi
}

main() {
    parse "$@"
    ((EUID == 0)) || die "this needs root. Run it with sudo."
    [[ -d /run/systemd/system ]] || die "this needs systemd. Without it, run 'agent serve' yourself."
    mkdir -p "$prefix"
    exec 9<"$prefix"
    flock 9
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    case $action in
        host) install_host ;;
        hub) install_hub ;;
        uninstall) uninstall ;;
    esac
}

main "$@"
