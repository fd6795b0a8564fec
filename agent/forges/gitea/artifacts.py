"""Puts a run's artifacts on Gitea's page of it, as zip files. Jobs download the hub's own."""

import asyncio
import hashlib
import io
import posixpath
import secrets
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from functools import partial
from typing import IO, Any

from agent.forges.errors import ForgeError, retrying
from agent.forges.gitea.claims import Claim
from agent.forges.gitea.client import NAME, Client, raise_if_away
from agent.forges.gitea.messages import Task, timestamp
from agent.hub import artifacts
from agent.hub.hub import Hub
from agent.protocol.archives import Decompressor
from agent.protocol.errors import AgentError, JobError, UnreachableError
from agent.protocol.storage import Artifact

BLOCK_BYTES = 8 << 20
_SERVICE = "/twirp/github.actions.results.api.v1.ArtifactService/"


async def publish(hub: Hub, client: Client, claim: Claim) -> list[str]:
    """Returns what went wrong, for the log. Safe to repeat: an upload replaces its namesake."""
    assert claim.run
    problems = []
    for artifact in await hub.db.read(artifacts.made_by, claim.run):
        try:
            with tempfile.TemporaryFile(dir=hub.settings.state_dir) as file:
                await _write_zip(hub, claim.run, artifact, file)
                await retrying(NAME, partial(_upload, client, claim.task, artifact, file))
        except UnreachableError:
            raise
        except (AgentError, OSError, tarfile.TarError) as error:
            problems.append(
                f"The artifact '{artifact.name}' is not on this page: {str(error).rstrip('.')}. "
                f"Get it with `agent artifacts {claim.run}`."
            )
    return problems


async def _write_zip(hub: Hub, run: int, artifact: Artifact, file: IO[bytes]) -> None:
    limit = hub.settings.storage.max_upload_size
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for part in reversed(artifact.parts):  # of two files with one name, the newer counts
            with tempfile.TemporaryFile(dir=hub.settings.state_dir) as tar:
                decompressor = Decompressor()
                async for chunk in await artifacts.content(hub.db, hub.blobs, run, part):
                    await asyncio.to_thread(_unpack, decompressor, chunk, tar, limit)
                decompressor.finish()
                tar.seek(0)
                await asyncio.to_thread(add_files, tar, archive, limit)


def _unpack(decompressor: Decompressor, chunk: bytes, tar: IO[bytes], limit: int) -> None:
    for plain in decompressor.feed(chunk):
        tar.write(plain)
        if tar.tell() > limit:
            raise _too_large()


def add_files(tar: IO[bytes], archive: zipfile.ZipFile, limit: int) -> None:
    """A job made the tar, and people will unpack the zip: it gets only files, and only inside."""
    taken, total = set(archive.namelist()), 0
    with tarfile.open(fileobj=tar, mode="r:") as members:
        for member in members:
            name = posixpath.normpath(f"/{member.name}").lstrip("/")
            name = name.encode(errors="surrogateescape").decode(errors="replace")
            if name in taken or not (member.isfile() or member.islnk()):
                continue
            try:
                source = members.extractfile(member)
            except (KeyError, RecursionError):
                raise JobError(f"the link {name} leads nowhere") from None
            if source:
                taken.add(name)
                with archive.open(name, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)
                if (total := total + source.tell()) > limit:
                    raise _too_large()


def _too_large() -> JobError:
    return JobError("unpacked, it is over storage.max_upload_size")


async def _upload(client: Client, task: Task, artifact: Artifact, file: IO[bytes]) -> None:
    """As `actions/upload-artifact@v4` does, since the server's API lists only those."""

    async def send(method: str, path: str, **options: Any) -> Any:
        headers = {"Authorization": f"Bearer {task.runtime_token}"}
        async with client.request(method, _SERVICE + path, headers=headers, **options) as response:
            raise_if_away(response)
            if not response.ok:
                raise ForgeError(
                    f"the answer to {path.partition('?')[0]} was HTTP {response.status}"
                )
            return await response.json() if method == "POST" else None

    about = {"workflow_run_backend_id": str(task.context["run_id"]), "name": artifact.name}
    new = about | {"version": 4, "expires_at": timestamp(artifact.expires_at)}
    created = await send("POST", "CreateArtifact", json=new)
    # The server names itself by its public address, and the hub may know it by another.
    place = created["signedUploadUrl"].partition(_SERVICE)[2]
    file.seek(0)
    digest, ids = hashlib.sha256(), list[str]()
    while block := await asyncio.to_thread(file.read, BLOCK_BYTES):
        await asyncio.to_thread(digest.update, block)
        ids.append(secrets.token_hex(16))  # the server keeps the blocks of a whole run together
        await send("PUT", f"{place}&comp=block&blockid={ids[-1]}", data=io.BytesIO(block))
    await send("PUT", f"{place}&comp=blocklist", data=_block_list(ids))
    whole = {"size": file.tell(), "hash": f"sha256:{digest.hexdigest()}"}
    await send("POST", "FinalizeArtifact", json=about | whole)


def _block_list(ids: Sequence[str]) -> str:
    return f"<BlockList>{''.join(f'<Latest>{id}</Latest>' for id in ids)}</BlockList>"
