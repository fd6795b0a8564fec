"""Whether a host could ever run a job, and what the job would take there. Pure."""

import hashlib
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from agent.config import Profile
from agent.devices.requests import Request, Unmet, device_labels, request_for, tpu_slices
from agent.protocol.devices import Inventory
from agent.protocol.errors import did_you_mean
from agent.protocol.messages import Registration, Resources
from agent.protocol.origins import Origin
from agent.protocol.units import size

Profiles = Mapping[str, Profile]
_BUILT_IN_PROFILE = re.compile(r"ubuntu-.+")


class Wants(NamedTuple):
    """All that decides where a job can run. Jobs that want the same wait in one line."""

    labels: tuple[str, ...]
    image: str | None
    operator_of: str | None  # the host whose own user submitted it
    avoid: tuple[str, ...] = ()  # hosts that an earlier attempt failed on

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> Self:
        labels, image, operator_of, avoid = stored
        return cls(tuple(labels), image, operator_of, tuple(avoid))

    @property
    def demand(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]


class Fit(NamedTuple):
    resources: Resources
    request: Request


def profiles_in(labels: Iterable[str], profiles: Profiles) -> dict[str, Profile]:
    wanted = {label.lower() for label in labels}
    return {name: profile for name, profile in profiles.items() if name.lower() in wanted}


def refusal(
    labels: Iterable[str], profiles: Profiles, submitter: str, origin: Origin | None = None
) -> str | None:
    """Why no host may run the job, whatever it has."""
    named = profiles_in(labels, profiles)
    if len(named) > 1:
        return f"runs-on names the profiles {' and '.join(map(repr, named))}. Choose one."
    for name, profile in named.items():
        if origin and origin.from_fork and profile.grants:
            return f"the profile '{name}' has grants, so it never serves a fork's pull request."
        if profile.allow and not _is_allowed(profile.allow, submitter, origin):
            who = origin.repository if origin else submitter
            return f"the profile '{name}' is not for {who}. An operator can add to its `allow`."
    return None


def _is_allowed(allow: Sequence[str], submitter: str, origin: Origin | None) -> bool:
    if origin is None:
        return f"user:{submitter}" in allow
    patterns = [entry.removeprefix("repo:") for entry in allow if entry.startswith("repo:")]
    return origin.repository is None or origin.is_among(patterns)  # a runner is asked again later


def own_labels(host: Registration) -> list[str]:
    return ["self-hosted", "linux", host.inventory.architecture, *host.labels]


def hardware(inventory: Inventory) -> str:
    """The same for hosts that can serve the same device requests."""
    models = [(d.vendor, d.model, d.arch, d.aliases) for d in inventory.devices]
    return sys.intern(repr((models, {len(chips) for chips in tpu_slices(inventory)})))


def plain_labels(labels: Iterable[str], inventories: Collection[Inventory]) -> frozenset[str]:
    """Those that no device meets, so that each must be a profile's name or a host's own label."""
    return frozenset(
        label
        for label in map(str.lower, labels)
        if not _BUILT_IN_PROFILE.fullmatch(label)
        and all(isinstance(request_for([label], each), Unmet) for each in inventories)
    )


def fit(wants: Wants, host: Registration, profiles: Profiles, suggest: bool = True) -> Fit | str:
    """What the job would take on this host, or why it could never run there.

    To `suggest` a label that is spelled alike costs twenty times as much as the rest.
    """
    if host.name in wants.avoid:
        return "an earlier attempt failed."
    named = profiles_in(wants.labels, profiles)
    name, profile = next(iter(named.items()), (None, Profile()))
    own = own_labels(host)
    met = {label.lower() for label in (*named, *own)}
    requests = [*profile.devices] + [
        label
        for label in wants.labels
        if label.lower() not in met and not _BUILT_IN_PROFILE.fullmatch(label.lower())
    ]
    request = request_for(requests, host.inventory)
    if isinstance(request, Unmet):
        known = [*profiles, *own, *device_labels(host.inventory)] if suggest else []
        label = f"'{request.label}'" + (f" of '{name}'" * (request.label in profile.devices))
        return f"label {label} {request.reason}.{did_you_mean(request.label, known)}"
    if profile.cpus and profile.cpus > (cpus := host.inventory.cpus):
        return f"profile '{name}' needs {profile.cpus:g} CPUs and the host has {cpus}."
    if profile.memory and profile.memory > (memory := host.inventory.memory_bytes):
        needed = size(profile.memory)
        return f"profile '{name}' needs {needed} of memory and the host has {size(memory)}."
    if not (host.guarded or wants.operator_of == host.name):
        return "the host cannot block link-local addresses, so it takes only its own user's jobs."
    resources = Resources(
        profile=name,
        devices=requests,
        image=profile.image,
        cpus=profile.cpus,
        memory_bytes=profile.memory,
        grants=profile.grants,
    )
    return Fit(resources, request)
