"""Which images a job may use, and when they are pulled."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from agent.containers import images
from agent.containers.engine import Json
from agent.containers.owned import OwnImages
from agent.protocol.errors import JobError
from agent.protocol.states import Cause
from agent.worker.site import Site
from agent.workflow.sections import Credentials

_IMAGE_NAME = re.compile(r"[A-Za-z0-9]([\w@:/+-]|\.(?!\.)){0,500}", re.ASCII)


class Image(NamedTuple):
    name: str
    details: Json  # as the engine inspects it

    @property
    def config(self) -> Json:
        return self.details.get("Config") or {}

    @property
    def variables(self) -> list[str]:
        return [line.partition("=")[0] for line in self.config.get("Env") or ()]


async def obtain(site: Site, wanted: str, credentials: Credentials | None) -> Image:
    """What a job's own credentials brought is pulled again for each job, so that the registry
    decides who may use it. Only layers that the host lacks are downloaded."""
    settings, marks = site.settings.containers, _Marks(site.settings.state_dir / "private-images")
    name = images.aliased(wanted, settings.image_aliases)
    if not _IMAGE_NAME.fullmatch(name):
        raise JobError(f"{name!r} is not the name of an image.", Cause.WORKFLOW)
    own = OwnImages(site.settings.state_dir, site.engine)
    details = await own.use(name)
    public = details if details and not marks.cover(details) else None
    if public and settings.pull != "always":
        return Image(name, public)
    if settings.pull == "never":
        state = "came with another job's credentials" if details else "is not on this host"
        raise JobError(
            f"The image {name} {state}, and containers.pull is 'never'. "
            + ("Set it to 'missing'." if details else f"Run `docker pull {name}` there."),
            Cause.IMAGE_PULL,
        )

    login = credentials._asdict() if credentials and images.same_registry(wanted, name) else None
    # Its id is not known yet. The mark on its name stays if we are cut short, as the pull may end.
    pending = images.short_name(name)
    if login and not public:
        marks.add(pending)
    try:
        await own.pull(name, login, site.log.note)
    except JobError:
        if login and not details:
            marks.discard(pending)
        raise
    if not (details := await own.use(name)):
        raise JobError(f"{name} was removed just after its pull. Try again.", Cause.IMAGE_PULL)
    if not login:
        marks.discard(details["Id"])
    elif not public or public["Id"] != details["Id"]:
        marks.add(details["Id"])
    marks.discard(pending)
    return Image(name, details)


class _Marks:
    """Names and ids of images, as files that all workers see."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def cover(self, details: Json) -> bool:
        names = (*(details.get("RepoTags") or ()), *(details.get("RepoDigests") or ()))
        return any(self._file(key).exists() for key in (details["Id"], *names))

    def add(self, key: str) -> None:
        self._folder.mkdir(exist_ok=True)
        self._file(key).write_text(key)

    def discard(self, key: str) -> None:
        self._file(key).unlink(missing_ok=True)

    def _file(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode()).hexdigest()
