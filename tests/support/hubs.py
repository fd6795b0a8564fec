"""A hub in this process, whose rounds and hosts a test drives by hand."""

import json
from contextlib import asynccontextmanager

from agent.config import Settings
from agent.hub import attempts, hosts, views
from agent.hub.dispatcher import Dispatcher
from agent.hub.hub import open_hub
from agent.hub.rows import Attempt, Target
from agent.protocol.callers import Caller, Role
from agent.protocol.messages import Finish, Poll, Result, RunRequest

ANN = Caller("ann", Role.USER)
PROFILES = {"urgent": {"devices": "gpu", "priority": 5}, "private": {"allow": ["user:bob"]}}


def job(label="gpu", **keys):
    return {"runs-on": label, "steps": [{"run": "true"}], **keys}


def legs(count, label="gpu", **strategy):
    return job(label, strategy={"matrix": {"leg": list(range(count))}, **strategy})


class DrivenHub:
    def __init__(self, hub, machines):
        self.hub = hub
        self.db = hub.db
        self.machines = machines
        self.dispatcher = Dispatcher(hub.planner, alone=False)

    async def join(self, machine):
        self.machines[machine.name] = machine
        await self.db.write(hosts.register, machine.name, machine.registration())

    async def submit(self, priority=0, **jobs):
        files = {"ci.yml": json.dumps({"on": "push", "jobs": jobs})}
        request = RunRequest(file="ci.yml", files=files, checkout={}, priority=priority)
        return (await self.hub.intake.submit(request, ANN))["run"]

    async def round(self):
        await self.db.write(self.dispatcher.round)

    async def poll(self, name):
        """The host leases what it is ordered to start, but does not yet report that."""
        machine, hub = self.machines[name], self.hub
        poll = Poll(attempts=dict.fromkeys(machine.leases, 0))
        orders = await self.db.write(attempts.orders, hub.planner, hub.vault, name, poll)
        for assignment in orders.start:
            machine.lease(assignment.ticket, assignment.resources.devices)
        return orders

    async def report(self, name):
        await self.db.write(hosts.report, name, self.machines[name].status())

    async def dispatch(self):
        """The assignments that a round leads to, by job."""
        await self.round()
        return {a.job: a for name in self.machines for a in (await self.poll(name)).start}

    async def finish(self, id, state="succeeded", **outputs):
        ticket = f"{id}-1"
        (machine,) = (m for m in self.machines.values() if ticket in m.leases)
        machine.release(ticket)
        report = Finish(result=Result(state=state, outputs=outputs), status=machine.status())
        attempt = Attempt.parse(ticket, machine.name)
        await self.db.write(attempts.finish, self.hub.planner, attempt, report)

    async def cancel(self, id):
        return await self.db.write(self.hub.planner.cancel, Target.parse(id), ANN)

    async def jobs(self, field):
        return {job["id"]: job[field] for job in await self.db.read(views.recent_jobs, 1000, None)}

    async def state(self, id):
        return (await self.db.read(views.outcome, Target.parse(id)))["state"]


@asynccontextmanager
async def two_hubs(folder, database):
    """Of one fleet. Without a `database`, they share a SQLite file."""
    settings = Settings(state_dir=folder, hub={"database": database}, profiles=PROFILES)
    async with open_hub(settings, None) as one, open_hub(settings, None) as other:
        yield DrivenHub(one, machines := {}), DrivenHub(other, machines)
