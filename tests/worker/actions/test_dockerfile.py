import pytest

from agent.protocol.errors import JobError
from agent.worker.actions.dockerfile import confine
from agent.worker.pulls import Image

NO_GPU = 'NVIDIA_VISIBLE_DEVICES="void" AMD_VISIBLE_DEVICES="void"'
PREAMBLE = ['LABEL job="7"', f"ENV {NO_GPU}"]
CONFIGS = {
    "cuda": {"Env": ["PATH=/bin", "NVIDIA_MOFED=enabled"]},
    "triggers": {"OnBuild": ["RUN true"]},
    "twice": {"Env": ["NVIDIA_VISIBLE_DEVICES=", "NVIDIA_VISIBLE_DEVICES=all"]},
}


async def confined(text):
    async def find_image(name):
        return Image(name, {"Id": f"id-of-{name}", "Config": CONFIGS.get(name)})

    return (await confine(text, "Dockerfile", {"job": "7"}, find_image)).splitlines()


async def test_images_are_resolved_and_stages_are_kept():
    text = """
        ARG NAME=base TAG="1.2"
        from --platform=$BUILDPLATFORM $NAME:${TAG}${SUFFIX:--slim} as Build
        FROM build
        FROM scratch
        COPY --from=Build --chown=1:1 a b /c/
        COPY --from=0 ["a b", "/c"]
        COPY --from=tools /a /b
        ADD files.tar $HOME
    """
    assert [line for line in await confined(text) if line not in PREAMBLE][1:] == [
        "FROM id-of-base:1.2-slim AS build",
        "FROM build AS stage-1",
        "FROM scratch AS stage-2",
        'COPY --from=Build --chown=1:1 ["a", "b", "/c/"]',
        'COPY --from=0 ["a b", "/c"]',
        'COPY --from=id-of-tools ["/a", "/b"]',
        'ADD ["files.tar", "$HOME"]',
    ]


async def test_each_instruction_becomes_one_line_that_cannot_swallow_the_next():
    text = "# syntax=x\r\nFROM a\r\nRUN one \\ \r\n  # why\r\n\r\n two\r\nLABEL job=8\nRUN end \\\\"
    assert (await confined(text))[1:] == [*PREAMBLE, "RUN one  two", "RUN end"]


async def test_no_variable_that_grants_devices_reaches_a_run():
    text = 'FROM cuda\nENV A="x y=z" DOCKER_RESOURCE_GPU=0\nARG NVIDIA_GDS\nENV OLD a "b c=d'
    assert (await confined(text))[2:] == [
        f'ENV NVIDIA_MOFED="" {NO_GPU}',
        'ENV A="x y=z" DOCKER_RESOURCE_GPU=0',
        f'ENV DOCKER_RESOURCE_GPU="" {NO_GPU}',
        "ARG NVIDIA_GDS",
        f'ENV NVIDIA_GDS="" {NO_GPU}',
        'ENV OLD a "b c=d',
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ADD https://example.invalid/a /a", "ADD of a URL"),
        ('ADD ["http\\u003a//example.invalid/a", "/a"]', "ADD of a URL"),
        ("ADD $SOURCE /a", "ADD of a URL or a variable"),
        ("ENV $NAME=all", "not a plain name"),
        ('COPY --"from"=a b c', "without quotes"),
        ("RUN cat <<EOF", "needs BuildKit"),
        ("FROM triggers", "ONBUILD"),
        ("FROM twice", "repeats a device variable"),
        ("FROM a b", "write FROM IMAGE"),
        ("apt-get update", "'APT-GET' is not an instruction"),
    ],
)
async def test_what_cannot_be_confined_is_refused_with_its_line(line, cause):
    with pytest.raises(JobError, match=f"^Dockerfile:3: .*{cause}"):
        await confined(f"FROM a\n\n{line}\n")
