"""The policy for a workflow's `container.options` and `volumes`.

A flag is honoured if it stays inside the container, or is granted. One that asks for what the
agent provides in its own way is dropped with a notice, so that existing workflows run unchanged.
Any other fails the job by name.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from agent.containers import flags
from agent.containers.mounts import Mount, parse_mount, parse_tmpfs, parse_volume
from agent.protocol.errors import JobError, did_you_mean
from agent.protocol.grants import Grants, capability_name
from agent.protocol.states import Cause

MAX_OPTIONS_LENGTH = 32 * 1024
MAX_VOLUMES = 256


@dataclass(frozen=True, kw_only=True)
class ContainerOptions:
    """What a workflow asked for and may have. The host's own limits still apply on top."""

    notices: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    user: str | None = None
    hostname: str | None = None
    workdir: str | None = None
    entrypoint: str | None = None  # empty clears the image's
    healthcheck: dict[str, Any] | None = None
    aliases: tuple[str, ...] = ()
    named_volumes: tuple[Mount, ...] = ()  # the names mean something only within one job
    anonymous_volumes: tuple[Mount, ...] = ()
    binds: tuple[Mount, ...] = ()
    shm_bytes: int | None = None
    private_ipc_shm: bool = False  # a large /dev/shm of its own, in place of the host's
    cpus: float | None = None
    memory_bytes: int | None = None
    host_network: bool = False
    host_config: dict[str, Any] = field(default_factory=dict)


_SWITCHES = {
    *("--detach", "--disable-content-trust", "--init", "--interactive", "--no-healthcheck"),
    *("--oom-kill-disable", "--privileged", "--publish-all", "--quiet", "--read-only", "--rm"),
    *("--tty", "--use-api-socket"),
}
_NO_EFFECT = {
    *("--attach", "--detach", "--disable-content-trust", "--expose", "--init", "--interactive"),
    *("--quiet", "--rm", "--tty"),
}
_LEASE = "the job gets the devices that its runs-on labels lease, and no others"
_LIFE_CYCLE = "the agent pulls, labels, logs and stops containers itself"
_OWN_NETWORK = "a job's containers reach each other by name, on a network of their own"
_HOST_LIMITS = "the host shares out its processors and memory; use --cpus and --memory"
_DROPPED = {
    "--platform": "a job runs the image for its host's own processor",
    "--env-file": "it would read a file on the host",
    **dict.fromkeys(("--gpus", "--device-cgroup-rule"), _LEASE),
    **dict.fromkeys(("--publish", "--publish-all"), _OWN_NETWORK),
    **dict.fromkeys(("--label", "--log-driver", "--log-opt", "--pull"), _LIFE_CYCLE),
    **dict.fromkeys(("--restart", "--stop-signal", "--stop-timeout"), _LIFE_CYCLE),
    **dict.fromkeys(("--cpu-shares", "--cpuset-cpus", "--cpuset-mems"), _HOST_LIMITS),
    **dict.fromkeys(("--memory-reservation", "--memory-swap", "--memory-swappiness"), _HOST_LIMITS),
}
_TEXT_FIELDS = {"--entrypoint", "--hostname", "--user", "--workdir"}
_HOST_CONFIG_LISTS = {
    "--cap-drop": "CapDrop",
    "--dns": "Dns",
    "--dns-option": "DnsOptions",
    "--dns-search": "DnsSearch",
}
_HEALTH_DURATIONS = {
    "--health-interval": "Interval",
    "--health-timeout": "Timeout",
    "--health-start-period": "StartPeriod",
    "--health-start-interval": "StartInterval",
}
_COMMON_FLAGS = (
    *("--add-host", "--cap-add", "--cpus", "--device", "--env", "--group-add", "--health-cmd"),
    *("--health-retries", "--ipc", "--memory", "--mount", "--shm-size", "--tmpfs", "--ulimit"),
    *("--volume", "--gpus", *_TEXT_FIELDS, *_HOST_CONFIG_LISTS, *_HEALTH_DURATIONS),
)

_HARMLESS_CAPABILITIES = {"SYS_PTRACE", "SYS_NICE"}
_DEVICE_GROUPS = {"video", "render"}
_DEVICE_RUNTIMES = {"nvidia", "amd", "habana"}
_DEVICE_PATHS = re.compile(r"/dev(/(dri|kfd|nvidia|accel|vfio).*)?")
# Under a vendor's runtime these alone hand devices to a container.
_DEVICE_VARIABLES = {"NVIDIA_VISIBLE_DEVICES", "AMD_VISIBLE_DEVICES", "HABANA_VISIBLE_DEVICES"}
_UNCONFINED = {"seccomp=unconfined", "apparmor=unconfined", "label=disable"}
_NAMESPACED_SYSCTLS = ("net.", "fs.mqueue.", "kernel.msg", "kernel.sem", "kernel.shm")


def parse_options(options: str, volumes: Sequence[str], grants: Grants) -> ContainerOptions:
    """Applies the policy. Raises JobError, naming everything that it refuses."""
    if len(options) > MAX_OPTIONS_LENGTH or len(volumes) > MAX_VOLUMES:
        raise JobError(
            f"A container may have {MAX_OPTIONS_LENGTH:,} characters of options and "
            f"{MAX_VOLUMES} volumes. Move variables to its env, and mount fewer folders.",
            Cause.WORKFLOW,
        )
    try:
        requests = list(flags.split_flags(options, _SWITCHES))
    except ValueError as error:
        raise JobError(f"Container options: {error}.", Cause.WORKFLOW) from None
    requests += [("--volume", volume) for volume in volumes if volume]

    policy = _Policy(grants)
    problems = []
    for flag, value in requests:
        try:
            policy.apply(flag, value)
        except ValueError as error:
            reason = str(error) if str(error).endswith("?") else f"{error}."
            problems.append(f"Container option '{_shown(flag, value)}': {reason}")
    if problems:
        raise JobError("\n".join(problems), Cause.WORKFLOW)
    return policy.result()


def _shown(flag: str, value: str | None) -> str:
    if value is None or flag in _SWITCHES:
        return flag
    return f"{flag} {value.partition('=')[0] if flag == '--env' else value}"


class _DroppedError(Exception):
    """The flag is left out, for this reason, and the job goes on."""


class _Policy:
    """Gathers the flags' effects. A flag that is refused raises ValueError."""

    def __init__(self, grants: Grants) -> None:
        self._grants = grants
        self._fields: dict[str, Any] = {}
        self._notices: list[str] = []
        self._env: dict[str, str] = {}
        self._health: dict[str, Any] = {}
        self._aliases: list[str] = []
        self._mounts: dict[str, Mount] = {}  # by target; the last one wins
        self._host_config: dict[str, Any] = {}

    def apply(self, flag: str, value: str | None) -> None:
        if value is None:
            raise ValueError("it needs a value, or is not a flag that is allowed here")
        if flag in _NO_EFFECT or (flag in _SWITCHES and not flags.boolean(value)):
            return
        try:
            self._apply(flag, value)
        except _DroppedError as reason:
            self._notices.append(f"Ignored '{_shown(flag, value)}': {reason}.")

    def result(self) -> ContainerOptions:
        mounts = self._mounts.values()
        volumes = [mount for mount in mounts if mount.kind == "volume"]
        if tmpfs := {m.target: m.tmpfs_options for m in mounts if m.kind == "tmpfs"}:
            self._host_config["Tmpfs"] = tmpfs
        return ContainerOptions(
            **self._fields,
            notices=tuple(dict.fromkeys(self._notices)),
            env=self._env,
            healthcheck=self._health or None,
            aliases=tuple(self._aliases),
            named_volumes=tuple(volume for volume in volumes if volume.source),
            anonymous_volumes=tuple(volume for volume in volumes if not volume.source),
            binds=tuple(mount for mount in mounts if mount.kind == "bind"),
            host_config=self._host_config,
        )

    def _apply(self, flag: str, value: str) -> None:
        match flag:
            case _ if flag in _DROPPED:
                raise _DroppedError(_DROPPED[flag])
            case _ if flag in _TEXT_FIELDS:
                self._fields[flag.removeprefix("--")] = value
            case _ if flag in _HOST_CONFIG_LISTS:
                self._append(_HOST_CONFIG_LISTS[flag], value)
            case "--env":
                self._set_variable(value)
            case "--name" | "--network-alias":
                self._aliases.append(value)
            case "--add-host":
                self._append("ExtraHosts", value.replace("=", ":", 1))
            case "--read-only":
                self._host_config["ReadonlyRootfs"] = True

            case _ if flag in _HEALTH_DURATIONS:
                self._health[_HEALTH_DURATIONS[flag]] = flags.duration_ns(value)
            case "--health-cmd":
                self._health["Test"] = ["CMD-SHELL", value]
            case "--health-retries":
                self._health["Retries"] = flags.integer(value)
            case "--no-healthcheck":
                self._health["Test"] = ["NONE"]

            # To Docker, zero means that there is no wish.
            case "--cpus":
                self._fields["cpus"] = flags.decimal(value) or None
            case "--memory":
                self._fields["memory_bytes"] = flags.size_bytes(value) or None
            case "--shm-size":
                self._fields["shm_bytes"] = flags.size_bytes(value) or None
            case "--pids-limit":
                if flags.integer(value, minimum=-1) < 1:
                    raise _DroppedError("a job cannot lift the host's limit")
                self._host_config["PidsLimit"] = int(value)
            case "--ulimit":
                self._set_ulimit(value)
            case "--sysctl":
                self._set_sysctl(value)

            case "--volume":
                self._mount(parse_volume(value))
            case "--mount":
                self._mount(parse_mount(value))
            case "--tmpfs":
                self._mount(parse_tmpfs(value))

            case "--device":
                self._add_device(value)
            case "--group-add" if value in _DEVICE_GROUPS:
                raise _DroppedError("the job is in the groups that its leased devices need")
            case "--group-add":
                self._append("GroupAdd", value)
            case "--runtime" if value in _DEVICE_RUNTIMES:
                raise _DroppedError(_LEASE)

            case _:
                self._loosen(flag, value)

    def _loosen(self, flag: str, value: str) -> None:
        """The flags that bear on isolation."""
        match flag, value:
            case (
                ("--network", "bridge" | "default")
                | ("--ipc" | "--cgroupns", "private")
                | ("--runtime", "runc")
            ):
                pass
            case "--ipc", "host":
                self._enlarge_shm()
            case "--network", "host":
                _require(self._grants.host_network, "host_network = true")
                self._fields["host_network"] = True
            case "--pid", "host":
                _require(self._grants.host_pid, "host_pid = true")
                self._host_config["PidMode"] = "host"
            case "--privileged", _:
                _require(self._grants.privileged, "privileged = true")
                self._host_config["Privileged"] = True
            case "--cap-add", _:
                name = capability_name(value)
                allowed = name in _HARMLESS_CAPABILITIES or self._grants.allows_capability(name)
                _require(allowed, f'capabilities = ["{name}"]')
                self._append("CapAdd", name)
            case "--security-opt", _:
                self._set_security(value if "=" in value else value.replace(":", "=", 1))
            case _:
                hint = "" if flag in _COMMON_FLAGS else did_you_mean(flag, _COMMON_FLAGS)
                raise ValueError(f"it is not allowed here.{hint or ' Remove it'}")

    def _set_variable(self, assignment: str) -> None:
        name, equals, value = assignment.partition("=")
        if not name:
            raise ValueError("expected NAME=value")
        if name in _DEVICE_VARIABLES:
            raise _DroppedError(_LEASE)
        if not equals:
            raise _DroppedError("the host's environment is not passed on; give it a value")
        self._env[name] = value

    def _set_ulimit(self, assignment: str) -> None:
        match = re.fullmatch("([a-z]+)=([^:]+)(?::(.+))?", assignment)
        if not match:
            raise ValueError("expected NAME=LIMIT or NAME=SOFT:HARD, such as memlock=-1")
        name, soft, hard = match[1], match[2], match[3] or match[2]
        limit = {"Name": name, "Soft": flags.integer(soft, -1), "Hard": flags.integer(hard, -1)}
        others = [other for other in self._host_config.get("Ulimits", ()) if other["Name"] != name]
        self._host_config["Ulimits"] = [*others, limit]

    def _set_sysctl(self, assignment: str) -> None:
        name, equals, value = assignment.partition("=")
        if not (equals and name.startswith(_NAMESPACED_SYSCTLS)):
            raise ValueError("expected NAME=value, for a network or IPC setting of the container")
        self._host_config.setdefault("Sysctls", {})[name] = value

    def _set_security(self, option: str) -> None:
        if option == "seccomp=unconfined" and not self._grants.allows_unconfined():
            raise _DroppedError("the engine's seccomp profile stays on")
        if option in _UNCONFINED:
            _require(self._grants.allows_unconfined(), "unconfined = true")
        elif option not in ("no-new-privileges", "no-new-privileges=true"):
            raise ValueError("it is not allowed here. Remove it")
        self._append("SecurityOpt", option)

    def _add_device(self, text: str) -> None:
        source, *rest = text.split(":")
        if not self._grants.allows_device(source):
            raise _DroppedError(_LEASE)
        permissions = rest.pop() if rest and re.fullmatch("[rwm]+", rest[-1]) else "rwm"
        self._append(
            "Devices",
            {
                "PathOnHost": source,
                "PathInContainer": rest[0] if rest else source,
                "CgroupPermissions": permissions,
            },
        )

    def _mount(self, mount: Mount) -> None:
        if mount.kind == "bind" and not self._grants.allows_mount(mount.source, writable=True):
            if self._grants.allows_mount(mount.source, writable=False):
                if not mount.read_only:
                    self._notices.append(f"{mount.source} is mounted read-only, as it is granted.")
                mount = Mount(kind="bind", source=mount.source, target=mount.target, read_only=True)
            elif mount.source == mount.target == "/dev/shm":
                self._enlarge_shm()
                return
            elif _DEVICE_PATHS.fullmatch(mount.source):
                raise _DroppedError(_LEASE)
            else:
                _require(False, f'mounts = ["{mount.source}{":ro" if mount.read_only else ""}"]')
        self._mounts[mount.target] = mount

    def _enlarge_shm(self) -> None:
        self._fields["private_ipc_shm"] = True
        self._notices.append("The job has a large /dev/shm of its own, in place of the host's.")

    def _append(self, key: str, value: object) -> None:
        self._host_config.setdefault(key, []).append(value)


def _require(granted: bool, grant: str) -> None:
    if not granted:
        raise ValueError(
            "it reaches outside the container. Remove it, or ask the operator to put "
            f"`{grant}` in the grants of both the job's profile and the host"
        )
