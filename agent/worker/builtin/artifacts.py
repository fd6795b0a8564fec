"""`actions/upload-artifact`, `actions/upload-artifact/merge` and `actions/download-artifact`."""

import posixpath
import re
import secrets
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, NonNegativeInt

from agent.protocol import units
from agent.protocol.errors import JobError, did_you_mean
from agent.protocol.states import Cause
from agent.protocol.storage import Artifact, ArtifactKind, ArtifactName, NewArtifact
from agent.worker import transfer
from agent.worker.builtin import streams
from agent.worker.builtin.inputs import Inputs, Unused, github, home_for, lines, unsupported
from agent.worker.builtin.versions import version_of
from agent.worker.folder import TEMP
from agent.worker.invocation import Invocation
from agent.workflow.globs import Globs, matching_names


class _StoreInputs(Inputs):
    name: ArtifactName
    retention_days: NonNegativeInt = 0
    compression_level: Unused = ""


class UploadInputs(_StoreInputs):
    name: ArtifactName = "artifact"
    path: str
    if_no_files_found: Literal["warn", "error", "ignore"] = "warn"
    include_hidden_files: bool | None = None
    overwrite: bool = False
    archive: bool = True


class MergeInputs(_StoreInputs):
    name: ArtifactName = "merged-artifacts"
    pattern: str = "*"
    include_hidden_files: bool = False
    separate_directories: bool = False
    delete_merged: bool = False


class DownloadInputs(Inputs):
    name: str = ""
    artifact_ids: Annotated[
        tuple[int, ...], BeforeValidator(lambda text: text.replace(",", " ").split())
    ] = ()
    pattern: str = "*"
    path: str = ""
    merge_multiple: bool = False
    repository: str = ""
    run_id: NonNegativeInt | None = None
    skip_decompress: bool = False
    digest_mismatch: Unused = ""  # a damaged artifact always fails the step
    github_token: Unused = ""


async def upload(step: Invocation) -> None:
    inputs, version = UploadInputs.parse(step.inputs), version_of(github(step)["action_ref"])
    hidden = inputs.include_hidden_files
    if hidden is None:
        hidden = version < (3, 2) or (4, 0) <= version < (4, 4)
    home = await home_for(step, inputs.path)
    globs = Globs(inputs.path, step.site.workspace, home, descendants=True)
    files = await transfer.search(step.containers, globs, folders=False, hidden=hidden)
    if not files:
        _report_no_files(step, inputs, hidden)
        return

    kind: ArtifactKind = "part" if version < (4, 0) else "whole"
    root = posixpath.commonpath(globs.roots)
    if not inputs.archive:
        if len(files) > 1:
            raise JobError(f"`archive: false` takes one file, and {len(files):,} match its `path`.")
        kind, root = "file", files[0]
        inputs = UploadInputs.parse({**step.inputs, "name": posixpath.basename(root)})
    root = posixpath.dirname(root) if files == [root] else root
    await _store(step, inputs, kind, root, files, overwrite=inputs.overwrite)


def _report_no_files(step: Invocation, inputs: UploadInputs, hidden: bool) -> None:
    message = f"No files match {', '.join(lines(inputs.path))}, so no artifact was uploaded."
    if not hidden and re.search(r"(^|[/\s])\.\w", inputs.path):
        message += " Hidden ones need `include-hidden-files: true`."
    if inputs.if_no_files_found == "error":
        raise JobError(message)
    (step.site.log.warning if inputs.if_no_files_found == "warn" else step.site.log.note)(message)


async def merge(step: Invocation) -> None:
    inputs, run = MergeInputs.parse(step.inputs), step.site.assignment.run
    if not (chosen := _matching(inputs.pattern, await _listing(step, run))):
        raise JobError(f"No artifact of this run matches '{inputs.pattern}'. Check `pattern`.")
    folder = f"{TEMP}/merge-{secrets.token_hex(8)}"
    await _fetch(step, run, chosen, folder, apart=inputs.separate_directories)
    globs = Globs(folder, "/", "/", descendants=True)
    hidden = inputs.include_hidden_files
    files = await transfer.search(step.containers, globs, folders=False, hidden=hidden)
    if not files:
        raise JobError("All of the files are hidden ones. Set `include-hidden-files: true`.")
    await _store(step, inputs, "whole", folder, files)
    if inputs.delete_merged:
        for part in (part for artifact in chosen for part in artifact.parts):
            await streams.ask(step, "DELETE", f"artifacts/{part}")
    await transfer.shell(step.containers, f"Cannot remove {folder}", 'rm -rf "$1"', folder)


async def download(step: Invocation) -> None:
    inputs, context = DownloadInputs.parse(step.inputs), github(step)
    major, _ = version_of(context["action_ref"])
    if inputs.repository.lower() not in ("", context["repository"].lower()):
        raise unsupported("repository", "A job can read only its own repository's artifacts.")
    is_own = inputs.run_id is None or str(inputs.run_id) == context["run_id"]
    if step.site.assignment.origin and not is_own:
        raise unsupported("run-id", "A job from a forge can read only its own run's artifacts.")
    run = step.site.assignment.run if is_own else str(inputs.run_id)
    chosen = _choose(step, inputs, await _listing(step, run))
    if inputs.skip_decompress and any(artifact.kind != "file" for artifact in chosen):
        raise unsupported("skip-decompress", "There is no zip file: upload with `archive: false`.")

    path = inputs.path or (inputs.name if major == 1 else ".")
    if path.startswith("~"):
        path = await home_for(step, path) + path[1:]
    folder = posixpath.normpath(posixpath.join(step.site.workspace, path))
    together = inputs.name or inputs.merge_multiple or (len(chosen) == 1 and major >= 5)
    await _fetch(step, run, chosen, folder, apart=not together)
    step.effects.outputs["download-path"] = folder


def _choose(step: Invocation, inputs: DownloadInputs, listed: list[Artifact]) -> list[Artifact]:
    if inputs.name and inputs.artifact_ids:
        raise JobError("Give either `name` or `artifact-ids`, not both.", Cause.WORKFLOW)
    if inputs.name:
        if chosen := [artifact for artifact in listed if artifact.name == inputs.name]:
            return chosen
        hint = did_you_mean(inputs.name, (artifact.name for artifact in listed))
        raise JobError(
            f"There is no artifact named '{inputs.name}'."
            + (hint or " Check that this job `needs` the one that uploads it.")
        )
    if inputs.artifact_ids:
        chosen = [artifact for artifact in listed if artifact.id in inputs.artifact_ids]
        if missing := sorted(set(inputs.artifact_ids) - {artifact.id for artifact in chosen}):
            message = f"The run has no artifact with the id {', '.join(map(str, missing))}."
            if not chosen:
                raise JobError(f"{message} Use the `artifact-id` output of the upload.")
            step.site.log.warning(message)
    elif not (chosen := _matching(inputs.pattern, listed)):
        step.site.log.note(f"No artifact matches '{inputs.pattern}'")
    return chosen


def _matching(pattern: str, listed: list[Artifact]) -> list[Artifact]:
    by_name = {artifact.name: artifact for artifact in listed}
    return [by_name[name] for name in matching_names(pattern, by_name)]


async def _listing(step: Invocation, run: str) -> list[Artifact]:
    return [Artifact(**each) for each in await streams.ask(step, "GET", f"runs/{run}/artifacts")]


async def _fetch(
    step: Invocation, run: str, chosen: Sequence[Artifact], folder: str, *, apart: bool
) -> None:
    """In the order of their upload, so that where files collide, the newest is what stays."""
    for artifact in sorted(chosen, key=lambda artifact: artifact.id):
        target = posixpath.join(folder, artifact.name) if apart else folder
        for part in artifact.parts:
            await streams.download(step, f"runs/{run}/artifacts/{part}", target)
        step.site.log.note(f"Downloaded {_describe(artifact)} to {target}")


async def _store(
    step: Invocation,
    inputs: _StoreInputs,
    kind: ArtifactKind,
    root: str,
    files: Sequence[str],
    *,
    overwrite: bool = False,
) -> None:
    new = NewArtifact(
        upload=secrets.token_hex(16),
        name=inputs.name,
        kind=kind,
        files=len(files),
        overwrite=overwrite,
        retention_days=inputs.retention_days,
    )
    answer = await streams.upload(step, "artifacts", new, root, files, faithful=False)
    artifact, site = Artifact(**answer), step.site
    site.log.note(f"Uploaded {_describe(artifact)}")
    hub, run = site.settings.hub.url, site.assignment.run
    step.effects.outputs |= {
        "artifact-id": str(artifact.id),
        "artifact-digest": artifact.digest or "",
        "artifact-url": f"{hub.rstrip('/')}/v1/runs/{run}/artifacts/{artifact.id}" if hub else "",
    }


def _describe(artifact: Artifact) -> str:
    files = f"{artifact.files:,} file{'s' * (artifact.files != 1)}"
    return f"the artifact {artifact.name} ({files}, {units.size(artifact.size_bytes)})"
