import shlex

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.containers.mounts import Mount
from agent.containers.options import MAX_OPTIONS_LENGTH, ContainerOptions, parse_options
from agent.protocol.errors import JobError
from agent.protocol.grants import Grants
from agent.protocol.states import Cause
from tests.support.shared import shared_data

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


def parse(options="", volumes=(), **grants):
    return parse_options(options, volumes, Grants(**grants))


def refusal(options="", volumes=(), **grants):
    with pytest.raises(JobError) as error:
        parse(options, volumes, **grants)
    assert error.value.cause is Cause.WORKFLOW
    return str(error.value)


@pytest.mark.parametrize(
    "options",
    [
        *("--env A=b=c", "--env=A=b=c", "-e A=b=c", "-eA=b=c", "-e=A=b=c", "-ite A=b=c"),
        *("-it -t=false --rm -tieA=b=c", '-e "A=b=c"', "-e A='b=c'", "\n--init\n -e A=b=c\r\n"),
        "-e A=0 --privileged=false -e A=b=c",
    ],
)
def test_flag_syntax(options):
    assert parse(options) == ContainerOptions(env={"A": "b=c"})


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ("--network bridge --ipc private --runtime runc --cpus 0", {}),
        ("-u 0:0 -h box -w /src", {"user": "0:0", "hostname": "box", "workdir": "/src"}),
        ('--entrypoint ""', {"entrypoint": ""}),
        ("--name db --net-alias sql", {"aliases": ("db", "sql")}),
        ('--shm-size "16gb" -m 1.5GiB', {"shm_bytes": 16 << 30, "memory_bytes": 3 << 29}),
        ("--cpus=.5 --shm-size 4096", {"cpus": 0.5, "shm_bytes": 4096}),
        ("--no-healthcheck", {"healthcheck": {"Test": ["NONE"]}}),
    ],
)
def test_fields(options, fields):
    assert parse(options) == ContainerOptions(**fields)


def test_health_check():
    options = parse(
        '--health-cmd "pg_isready -U me" --health-interval 1m30s --health-timeout=500ms '
        "--health-retries 5"
    )
    assert options.healthcheck == {
        "Test": ["CMD-SHELL", "pg_isready -U me"],
        "Interval": 90 * 10**9,
        "Timeout": 500 * 10**6,
        "Retries": 5,
    }


def test_host_config():
    options = parse(
        "--cap-add=sys_nice --cap-add CAP_SYS_PTRACE --cap-drop ALL --group-add 992 --read-only "
        "--ulimit nofile=1 --ulimit memlock=-1 --ulimit nofile=10:20 --pids-limit 99 "
        "--add-host a=10.0.0.1 --dns 10.0.0.2 --sysctl net.core.somaxconn=9 "
        "--security-opt no-new-privileges:true --tmpfs /run:exec,size=1g "
        "--mount type=tmpfs,destination=/dev/shm,tmpfs-size=1k"
    )
    assert options.host_config == {
        "CapAdd": ["SYS_NICE", "SYS_PTRACE"],
        "CapDrop": ["ALL"],
        "GroupAdd": ["992"],
        "ReadonlyRootfs": True,
        "Ulimits": [
            {"Name": "memlock", "Soft": -1, "Hard": -1},
            {"Name": "nofile", "Soft": 10, "Hard": 20},
        ],
        "PidsLimit": 99,
        "ExtraHosts": ["a:10.0.0.1"],
        "Dns": ["10.0.0.2"],
        "Sysctls": {"net.core.somaxconn": "9"},
        "SecurityOpt": ["no-new-privileges=true"],
        "Tmpfs": {"/run": "exec,size=1g", "/dev/shm": "size=1024"},
    }


def test_volumes():
    options = parse("-v cache:/a:ro,z --mount src=db,dst=/b/", ["/c", "/d:ro", ""])
    assert options == ContainerOptions(
        named_volumes=(
            Mount(kind="volume", source="cache", target="/a", read_only=True),
            Mount(kind="volume", source="db", target="/b"),
        ),
        anonymous_volumes=(
            Mount(kind="volume", target="/c"),
            Mount(kind="volume", target="/d", read_only=True),
        ),
    )


@pytest.mark.parametrize(
    "option",
    [
        *("--gpus all", "--device /dev/kfd", "--device /dev/sda", "--group-add video"),
        *("--runtime nvidia", "--volume /dev/dri/by-path:/dev/dri/by-path", "--volume /dev:/dev"),
        *("--mount type=bind,src=/dev/vfio,dst=/dev/vfio", "--env NVIDIA_VISIBLE_DEVICES=all"),
        *("--env-file /etc/settings", "--security-opt seccomp=unconfined", "--env PATH"),
        *("--publish 80:80", "--label owner=me", "--pids-limit -1", "--memory-swap -1"),
    ],
)
def test_dropped_with_a_notice_and_no_other_effect(option):
    options = parse(option)
    (notice,) = options.notices
    assert option.removesuffix("=all") in notice
    assert options == ContainerOptions(notices=(notice,))


@pytest.mark.parametrize("option", ["--ipc=host", "-v /dev/shm:/dev/shm"])
def test_the_hosts_shared_memory_becomes_a_private_one(option):
    options = parse(option)
    assert options == ContainerOptions(private_ipc_shm=True, notices=options.notices[:1])


DATA = Mount(kind="bind", source="/data", target="/mnt")


@pytest.mark.parametrize(
    ("option", "grant", "fields"),
    [
        ("--privileged", {"privileged": True}, {"host_config": {"Privileged": True}}),
        ("--network host", {"host_network": True}, {"host_network": True}),
        ("--pid host", {"host_pid": True}, {"host_config": {"PidMode": "host"}}),
        ("--cap-add bpf", {"capabilities": ("BPF",)}, {"host_config": {"CapAdd": ["BPF"]}}),
        ("--volume //data/:/mnt", {"mounts": ("/data",)}, {"binds": (DATA,)}),
        ("--mount type=bind,source=/data,target=/mnt", {"mounts": ("/data/",)}, {"binds": (DATA,)}),
        (
            "--security-opt apparmor:unconfined",
            {"unconfined": True},
            {"host_config": {"SecurityOpt": ["apparmor=unconfined"]}},
        ),
    ],
)
def test_needs_a_grant(option, grant, fields):
    (name,) = grant
    assert f"'{option}'" in refusal(option)
    assert f"`{name} = " in refusal(option)
    assert parse(option, **grant) == ContainerOptions(**fields)


def test_a_granted_device_is_passed_on():
    options = parse("--device /dev/fuse:rw --device /dev/kvm", devices=("/dev/fuse",))
    assert options.host_config["Devices"] == [
        {"PathOnHost": "/dev/fuse", "PathInContainer": "/dev/fuse", "CgroupPermissions": "rw"}
    ]


def test_a_read_only_grant_makes_the_mount_read_only():
    options = parse(volumes=["/data:/mnt"], mounts=("/data:ro",))
    assert [bind.read_only for bind in options.binds] == [True]
    assert "read-only" in options.notices[0]


@pytest.mark.parametrize("source", ["/data/link", "/data/../etc", "/data2", "/", "/dev/dri/../.."])
def test_a_mount_grant_covers_only_its_own_path(source):
    assert "outside the container" in refusal(volumes=[f"{source}:/mnt"], mounts=("/data",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shm-sise 1g", "Did you mean '--shm-size'?"),
        ("--userns host", "'--userns host': it is not allowed"),
        ("--network container:other", "not allowed"),
        ("--ipc container:other", "not allowed"),
        ("--volumes-from other", "not allowed"),
        ("--use-api-socket", "not allowed"),
        ("--runtime other", "not allowed"),
        ("--security-opt seccomp=/etc/profile.json", "not allowed"),
        ("--mount dst=/a,volume-opt=device=/etc", "'volume-opt' is not allowed"),
        ("--mount type=volume,src=/etc,dst=/a", "a volume's name"),
        ("--tmpfs /a:rbind", "'rbind' is not allowed"),
        ("-v a:/a:rshared", "'rshared' is not allowed"),
        ("-v ../up:/a", "a volume's name"),
        ("-v a:b", "absolute path in the container"),
        ("--sysctl kernel.core_pattern=x", "network or IPC setting"),
        ("--shm-size lots", "expected a size"),
        ("--memory 99999999999t", "too large"),
        ("--health-interval 10", "with its unit"),
        ("--cpus nan", "expected a number"),
        ("--ulimit nofile", "NAME=LIMIT"),
        ("--user", "needs a value"),
        ("--health-cmd redis-cli ping", "'ping' is not a flag"),
        ('-e "A=1', "never closed"),
        pytest.param("-i " * MAX_OPTIONS_LENGTH, "characters of options", id="too long"),
    ],
)
def test_refused_whatever_is_granted(options, message):
    assert message in refusal(options, privileged=True, host_network=True, mounts=("/etc",))


def test_names_every_problem_at_once():
    assert len(refusal("--privileged --gpus all --pid=host", ["/etc:/etc"]).splitlines()) == 3


FLAGS = """-v --mount --tmpfs --device --cap-add --security-opt --network --pid --ipc --privileged
    --runtime -e -it --ulimit --sysctl --shm-size --cpus --health-timeout --uts --other"""
PIECES = """/ /dev /etc .. : , = ro host ALL type=bind type=tmpfs src= dst=/a :/a seccomp label
    unconfined disable true 1 -1 g s name " \\"""
values = st.lists(st.sampled_from(PIECES.split()) | st.text(max_size=2), max_size=6).map("".join)


@seeded
@given(st.sampled_from(FLAGS.split()), st.sampled_from([" ", "=", ""]), values, st.booleans())
def test_without_grants_nothing_leaves_the_container(flag, separator, value, quoted):
    try:
        options = parse(flag + separator + (shlex.quote(value) if quoted else value))
    except JobError:
        return
    assert (options.binds, options.host_network) == ((), False)
    assert options.host_config.keys() <= {"Tmpfs", "Ulimits"}
    assert not any("/" in volume.source for volume in options.named_volumes)


@seeded
@given(st.dictionaries(st.text("abc_", min_size=1), st.text()))
def test_quoted_values_arrive_unchanged(env):
    words = [word for name, value in env.items() for word in ("-e", f"{name}={value}")]
    assert parse(shlex.join(words)).env == env


def containers_in(node):
    if isinstance(node, list):
        node = dict(enumerate(node))
    if isinstance(node, dict):
        if isinstance(node.get("options"), str) or "volumes" in node:
            yield node.get("options", ""), node.get("volumes", [])
        for child in node.values():
            yield from containers_in(child)


def test_real_workflows_need_only_the_grants_that_they_plainly_ask_for():
    passed, refused = 0, []
    for path in shared_data("corpus").rglob("*.y*ml"):
        if "options: " not in (text := path.read_text()) and "volumes:" not in text:
            continue
        for options, volumes in containers_in(yaml.load(text, yaml.CSafeLoader)):
            if "${{" in options:
                continue
            try:
                parse(options, volumes)
                passed += 1
            except JobError as error:
                refused += str(error).splitlines()
    assert passed >= 10
    assert all(
        any(grant in line for grant in ("`privileged", "`mounts", '`capabilities = ["ALL"]'))
        for line in refused
    )
