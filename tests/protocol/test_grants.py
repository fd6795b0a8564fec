import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.protocol.grants import Grants


def test_is_true_only_if_it_grants_something():
    assert not Grants()
    assert Grants(link_local=True)
    assert not Grants(privileged=True, mounts=("/a",)) & Grants(host_pid=True, mounts=("/ab",))


def test_both_sides_narrow_a_mount():
    profile = Grants(mounts=("/data/models", "/scratch/", "/etc"))
    host = Grants(mounts=("/data:ro", "/scratch"))
    assert (profile & host).mounts == ("/data/models:ro", "/scratch")


def test_capabilities_match_in_any_spelling():
    profile = Grants(capabilities=("cap_ipc_lock", "NET_ADMIN"))
    assert (profile & Grants(capabilities=("IPC_LOCK",))).capabilities == ("IPC_LOCK",)
    assert (profile & Grants(capabilities=("all",))).capabilities == ("IPC_LOCK", "NET_ADMIN")


@pytest.mark.parametrize("path", ["data", "/data:/data", "/data/../etc", "/data:rw", ""])
def test_refuses_what_is_not_a_plain_host_path(path):
    with pytest.raises(ValueError, match="absolute path on the host"):
        Grants(mounts=(path,))


def some(*values):
    return st.lists(st.sampled_from(values), max_size=3).map(tuple)


grants = st.builds(
    Grants,
    **dict.fromkeys(
        ["privileged", "unconfined", "host_network", "host_pid", "link_local"], st.booleans()
    ),
    capabilities=some("ALL", "bpf", "CAP_NET_ADMIN"),
    mounts=some("/a", "/a:ro", "/b", "/b:ro"),
    devices=some("/dev/fuse", "/dev/kvm"),
)


def allowed(grants):
    return [
        *(grants.privileged, grants.host_network, grants.host_pid, grants.link_local),
        grants.allows_unconfined(),
        *map(grants.allows_capability, ["ALL", "BPF", "NET_ADMIN", "SYS_ADMIN"]),
        *(grants.allows_mount(path, writable=rw) for path in ("/a", "/b") for rw in (False, True)),
        *map(grants.allows_device, ["/dev/fuse", "/dev/kvm"]),
    ]


@settings(derandomize=True, deadline=None, database=None)
@given(grants, grants)
def test_the_intersection_allows_just_what_both_do(one, other):
    assert one & other == other & one
    assert allowed(one & other) == list(map(min, allowed(one), allowed(other)))
