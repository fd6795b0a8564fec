"""What `agent run` prints before and after the logs."""

from collections.abc import Iterator

from agent.cli import text
from agent.cli.jobs import jobs_table, verdict
from agent.cli.text import Json


def heading(run: Json) -> str:
    return text.printable(f"Run {run['run']}: {run['name']} (event: {run['event']})")


def results(run: str, outcome: Json) -> str:
    parts = [""]
    for job in outcome["jobs"]:
        result, name = job["result"] or {}, text.printable(job["name"])
        if summary := result.get("summary", "").strip():
            title = text.styled(f"Summary of {name}", bold=True)
            parts += [title, text.printable(summary, keep="\n\t"), ""]
        if annotations := result.get("annotations"):
            title = text.styled(f"Annotations of {name}", bold=True)
            parts += [title, *map(_annotation, annotations), ""]
    return "\n".join([*parts, jobs_table(outcome["jobs"]), f"Run {run} {_verdict(outcome)}"])


def _verdict(outcome: Json) -> str:
    if outcome["state"] == "succeeded" and all(j["state"] == "skipped" for j in outcome["jobs"]):
        return "skipped every job."
    return verdict(outcome)


def _annotation(note: Json) -> str:
    place = ":".join(filter(None, (note["file"], note["line"])))
    parts = (note["level"], place, note["title"], note["message"])
    return text.printable(": ".join(filter(None, parts)), keep="\n\t")


def preview(run: Json) -> str:
    """A table of the jobs, with the notes on each under its row."""
    jobs = run["preview"]
    headings, *rows = text.table(["JOB", "DEVICES", "IMAGE", "NEEDS"], map(_row, jobs)).split("\n")
    lines = [text.printable(f"Dry run: {run['name']} (event: {run['event']})"), "", headings]
    for job, row in zip(jobs, rows, strict=True):
        indent = "  " * (job["depth"] + 2)
        notes = (text.styled(text.printable(indent + note), dim=True) for note in _notes(job))
        lines += [row, *notes]
    return "\n".join(lines)


def _row(job: Json) -> list[str]:
    """Jobs go by their keys, as they do in `needs` and after -j."""
    undecided = job["undecided"].keys()
    leg = f" ({job['leg']})" if job["leg"] else ""
    return [
        "↳ " * job["depth"] + job["key"] + leg,
        job["devices"] or "?" * ("runs-on" in undecided),
        job["image"] or "?" * bool(undecided & {"runs-on", "container"}),
        ", ".join(job["needs"]),
    ]


def _notes(job: Json) -> Iterator[str]:
    if job["callee"]:
        yield f"calls {job['callee']}"
    if job["reason"]:
        yield f"{job['outcome']}: {job['reason']}"
    if job["unmet"]:
        yield f"no host can run it: {job['unmet']}"
    parts: dict[str, list[str]] = {}
    for part, earlier in job["undecided"].items():
        if part not in ("if", "name"):  # the reason covers the one, and the other is not shown
            parts.setdefault(earlier, []).append(part)
    for earlier, names in parts.items():
        yield f"known after '{earlier}': {', '.join(names)}"
