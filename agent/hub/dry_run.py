"""What a run would do, with each job's devices and image on the hosts that the hub knows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from sqlalchemy import select

from agent.hub.matching import Fit, Profiles, Wants, fit, refusal
from agent.hub.store.database import Transaction
from agent.hub.store.schema import hosts
from agent.protocol.messages import Registration
from agent.workflow.model import Workflow
from agent.workflow.node import RunContext
from agent.workflow.preview import PreviewJob, preview


def dry_run(
    tx: Transaction, context: RunContext, workflows: Mapping[str, Workflow], profiles: Profiles
) -> list[dict[str, Any]]:
    rows = tx.execute(select(hosts.c.registration)).scalars()
    known = [Registration(**registration) for registration in rows]
    return [
        asdict(job) | _placed(job, known, profiles, submitter=context.github["actor"])
        for job in preview(context, workflows)
    ]


def _placed(
    job: PreviewJob, known: Sequence[Registration], profiles: Profiles, submitter: str
) -> dict[str, Any]:
    if job.labels is None:
        return {"devices": None, "unmet": None}
    if refused := refusal(job.labels, profiles, submitter):
        return {"devices": None, "unmet": refused}
    unmet = "no host has joined yet"
    for host in known:
        match fit(Wants(tuple(job.labels), job.image, operator_of=host.name), host, profiles):
            case Fit(resources, request):
                models = sorted(
                    {d.model for d in host.inventory.devices if d.id in request.candidates}
                )
                default = (
                    None if "image" in job.undecided else resources.image or host.default_image
                )
                return {
                    "devices": f"{request.count} x {' or '.join(models)}"
                    if request.count
                    else "none",
                    "image": job.image or default,
                    "unmet": None,
                }
            case str(unmet):
                pass
    return {"devices": None, "unmet": unmet}
