"""For `agent doctor`. It changes nothing there, so it cannot try the token: that would register."""

from collections.abc import AsyncIterator

from agent.config import Settings
from agent.forges.errors import ForgeAwayError, ForgeError
from agent.forges.forge import served
from agent.forges.gitea.client import NAME, connect, registration_token
from agent.protocol.errors import UsageError


async def diagnose(settings: Settings) -> AsyncIterator[tuple[str, str | None]]:
    """Findings, each with its remedy if it is a warning. An error is raised."""
    async with connect(settings.gitea) as client:
        try:
            await client.ping()
        except ForgeAwayError as error:
            remedy = "Check gitea.url, gitea.ca_file, the network, and that Actions is enabled."
            raise ForgeError(f"{str(error).rstrip('.')}. {remedy}") from None
    yield f"{client.url} answers the runner protocol.", None
    if profiles := served(NAME, settings.profiles):
        yield f"Its jobs can run on: {', '.join(profiles)}.", None
    else:
        yield "No profile is open to Gitea.", "Add [profiles.NAME], for `runs-on: NAME`."
    try:
        registration_token(settings.gitea.token_file)
    except UsageError as error:
        yield "No new runner can be registered.", str(error)
    else:
        yield "The registration token can be read. The hub's log says if Gitea refuses it.", None
