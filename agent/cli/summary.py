"""What `agent run` prints before and after the logs."""

from agent.cli import text
from agent.cli.jobs import jobs_table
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
    parts.append(jobs_table(outcome["jobs"]))
    why = f": {outcome['reason']}" if outcome["state"] == "cancelled" and outcome["reason"] else "."
    return "\n".join([*parts, f"Run {run} {text.state(outcome['state'])}{text.printable(why)}"])


def _annotation(note: Json) -> str:
    place = ":".join(filter(None, (note["file"], note["line"])))
    parts = (note["level"], place, note["title"], note["message"])
    return text.printable(": ".join(filter(None, parts)), keep="\n\t")


def preview(run: Json) -> str:
    def row(job: Json) -> list[object]:
        notes = [
            job["reason"] and f"{job['outcome']}: {job['reason']}",
            job["callee"] and f"calls {job['callee']}",
            job["unmet"] and f"no host can run it: {job['unmet']}",
            *(f"{part} depends on {what}" for part, what in job["undecided"].items()),
        ]
        needs = ", ".join(job["needs"])
        return [job["name"], needs, job["devices"], job["image"], "; ".join(filter(None, notes))]

    table = text.table(["JOB", "NEEDS", "DEVICES", "IMAGE", "NOTE"], map(row, run["preview"]))
    return text.printable(f"{run['name']} (event: {run['event']})") + f"\n{table}"
