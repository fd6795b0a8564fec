"""For `agent doctor`. It changes nothing on GitHub, and leaves the hub's sessions alone."""

from collections.abc import AsyncIterator

from agent.config import Settings
from agent.forges.errors import ForgeAwayError, ForgeError, retrying
from agent.forges.forge import served
from agent.forges.github.client import connect
from agent.forges.github.scaling import label_difference, labels_of
from agent.forges.github.transport import FORGE

_LABELS = (
    "Labels are fixed when a set is made, and GHES before 3.21 may keep only the name. "
    "Set github_labels to match, or rename the profile to get a new set."
)


async def diagnose(settings: Settings) -> AsyncIterator[tuple[str, str | None]]:
    """Findings, each with its remedy if it is a warning. An error is raised."""
    async with connect(settings.github) as client:
        try:
            await retrying(FORGE, client.access, attempts=3)
        except ForgeAwayError as error:
            remedy = "Check github.url, github.ca_file, https_proxy and the network."
            raise ForgeError(f"{str(error).rstrip('.')}. {remedy}") from None
        who = "App" if settings.github.key_file else "token"
        yield f"The {who} may manage the runners of {client.scope.name}.", None
        group = await client.group()
        offered = served(FORGE, settings.profiles)
        if not offered:
            yield "No profile is open to GitHub.", "Add [profiles.NAME], for `runs-on: NAME`."
        for name, profile in offered.items():
            if not (found := await client.find_set(group, name)):
                yield f"The scale set '{name}' will be made when the hub starts.", None
            elif difference := label_difference(found, labels_of(name, profile)):
                yield difference, _LABELS
            else:
                yield f"The scale set '{name}' is there.", None
