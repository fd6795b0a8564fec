"""Turns what a container is to be into the engine's create request. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from agent.containers.engine import Json
from agent.containers.mounts import Mount
from agent.containers.options import ContainerOptions
from agent.protocol.devices import Passthrough

DEFAULT_SHM_BYTES = 1 << 30  # only what is used counts, and the engine's 64 MiB fails PyTorch
LARGE_SHM_BYTES = 16 << 30


@dataclass(frozen=True, kw_only=True)
class Spec:
    image: str
    labels: Mapping[str, str]
    network: str  # a network's name, "none", "host" or "container:ID"
    passthrough: Passthrough
    options: ContainerOptions
    volume_prefix: str
    entrypoint: Sequence[str] | None = None
    command: Sequence[str] | None = None
    env: Mapping[str, str] = field(default_factory=dict)  # `docker inspect` shows these
    workdir: str | None = None
    binds: Sequence[str] = ()
    aliases: Sequence[str] = ()
    cpus: float | None = None  # the profile's limits, which the options can only lower
    memory_bytes: int | None = None


def create_request(spec: Spec) -> Json:
    options = spec.options
    request = {
        "Image": spec.image,
        "Entrypoint": spec.entrypoint,
        "Cmd": spec.command,
        "Env": [f"{name}={value}" for name, value in {**spec.env, **spec.passthrough.env}.items()],
        "User": options.user,
        "Hostname": options.hostname,
        "WorkingDir": options.workdir or spec.workdir,
        "Healthcheck": {"Test": ["NONE"]},  # the engine would keep its command and its output
        "Labels": dict(spec.labels),
        "HostConfig": _host_config(spec),
    }
    if spec.network.partition(":")[0] not in ("none", "host", "container"):
        endpoint = {"Aliases": [*spec.aliases, *options.aliases]}
        request["NetworkingConfig"] = {"EndpointsConfig": {spec.network: endpoint}}
    return request


def _host_config(spec: Spec) -> Json:
    options, lease, asked = spec.options, spec.passthrough, spec.options.host_config
    ulimits = {name: {"Name": name, "Soft": n, "Hard": n} for name, n in lease.ulimits.items()}
    ulimits |= {limit["Name"]: limit for limit in asked.get("Ulimits", ())}
    shm = (LARGE_SHM_BYTES * options.private_ipc_shm, options.shm_bytes, lease.shm_bytes)
    memory = min(filter(None, (options.memory_bytes, spec.memory_bytes)), default=0)
    cpus = min(filter(None, (options.cpus, spec.cpus)), default=0)
    mounts = (*options.binds, *options.named_volumes, *options.anonymous_volumes)
    return {
        "LogConfig": {"Type": "none"},  # or the engine would store output before it is masked
        **asked,
        "NetworkMode": spec.network,
        "IpcMode": "private",
        "Binds": list(spec.binds),
        "Mounts": [_mount(mount, spec) for mount in mounts],
        "Devices": [*asked.get("Devices", ()), *map(_device, lease.nodes.items())],
        "DeviceRequests": [
            {"Driver": driver, "DeviceIDs": ids, "Capabilities": _capabilities(lease)}
            for driver, ids in lease.requests.items()
        ],
        "GroupAdd": [*asked.get("GroupAdd", ()), *map(str, lease.groups)],
        "Ulimits": list(ulimits.values()),
        "ShmSize": max(filter(None, shm), default=DEFAULT_SHM_BYTES),
        "Memory": memory,
        "MemorySwap": memory,
        "NanoCpus": round(cpus * 1e9),
    }


def _capabilities(lease: Passthrough) -> list[list[str]] | None:
    return [list(lease.capabilities)] if lease.capabilities else None


def _device(paths: tuple[str, str]) -> Json:
    return {"PathInContainer": paths[0], "PathOnHost": paths[1], "CgroupPermissions": "rwm"}


def _mount(mount: Mount, spec: Spec) -> Json:
    request = {"Type": mount.kind, "Target": mount.target, "ReadOnly": mount.read_only}
    if mount.kind == "bind":
        return request | {"Source": mount.source}
    # The labels have it removed with the job, and the prefix keeps other jobs' volumes apart.
    name = mount.source and f"{spec.volume_prefix}-{mount.source}"
    return request | {"Source": name, "VolumeOptions": {"Labels": dict(spec.labels)}}
