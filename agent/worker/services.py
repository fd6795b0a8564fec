"""A job's `services`. They start before the job takes its devices, and get none."""

import asyncio
import os
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from agent.containers import ports
from agent.containers.health import HealthCheck
from agent.containers.launcher import PIPES, Process
from agent.containers.options import ContainerOptions
from agent.containers.ports import Port
from agent.containers.program import Program, command_line, split_arguments
from agent.protocol.errors import JobError
from agent.protocol.places import socket_address
from agent.protocol.states import Cause
from agent.worker.enclosure import Enclosure
from agent.worker.once import together
from agent.worker.pulls import Image
from agent.worker.site import Site
from agent.worker.tail import Tail
from agent.workflow.expressions import Value
from agent.workflow.sections import Container

MAX_SERVICES = 20


@dataclass(frozen=True)
class Service:
    name: str
    program: Program
    output: Tail
    ports: list[Port]


class Services:
    def __init__(self, site: Site, enclosure: Enclosure) -> None:
        self._site = site
        self._enclosure = enclosure
        self._started: list[Service] = []
        self._relays: list[asyncio.Server] = []
        self._watching = True

    @property
    def context(self) -> dict[str, Value]:
        return {
            service.name: {
                "id": service.program.container,
                "network": self._enclosure.network,
                "ports": {str(port.inner): str(port.outer) for port in service.ports},
            }
            for service in self._started
        }

    async def start(self, wanted: Mapping[str, Container]) -> None:
        """Returns once all that have a health check pass it."""
        if wanted and self._enclosure.network == "none":
            raise JobError(
                "The job has services, but this host gives jobs no network on which to reach "
                'them. Set containers.network = "bridge", or run the job on another host.',
                Cause.WORKFLOW,
            )
        if len(wanted) > MAX_SERVICES:
            raise JobError(f"A job may have {MAX_SERVICES} services. Split it.", Cause.WORKFLOW)
        published = plan_ports(wanted)
        await together(*(self._start(name, wanted[name], published[name]) for name in wanted))

    async def publish(self, container: str, image: Image) -> None:
        """Make the services' ports those of `localhost` in `container`."""
        engine, targets = self._site.engine, {}
        for service in self._started:
            details = await engine.call(engine.api.inspect_container, service.program.container)
            endpoint = details["NetworkSettings"]["Networks"].get(self._enclosure.network, {})
            for port in service.ports:
                if port.protocol != "tcp":
                    self._site.log.warning(
                        f"UDP is not published on localhost. Send to {service.name}:{port.inner}."
                    )
                elif address := endpoint.get("IPAddress"):
                    targets[port.outer] = address, port.inner
        if targets:
            listeners = await self._listen(container, image, list(targets))
            for listener, target in zip(listeners, targets.values(), strict=True):
                self._relays.append(await ports.relay(listener, *target))

    def stop_watching(self) -> None:
        """From here on, a service's end is our own doing."""
        self._watching = False
        for relay in self._relays:
            relay.close()

    async def close(self) -> None:
        """Call once their containers are gone."""
        tasks = [service.program.ended for service in self._started]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _start(self, name: str, wanted: Container, published: list[Port]) -> None:
        site, enclosure = self._site, self._enclosure
        options = enclosure.options(wanted)
        image = await enclosure.image(wanted.image, wanted.credentials)
        entrypoint = wanted.entrypoint or options.entrypoint
        process = Process(
            command_line(image.config, entrypoint, split_arguments(wanted.command)),
            options.workdir or image.config.get("WorkingDir") or "/",
            enclosure.permitted(options.env | wanted.env),
        )
        site.log.note(f"Starting the service {name}, in {image.name}")
        output, spec = (
            Tail(site.log.masker),
            replace(enclosure.spec(image, options), aliases=[name]),
        )
        program = await enclosure.start_program(image, spec, process, output.take)
        self._started.append(service := Service(name, program, output, published))
        if check := HealthCheck.of(image.config, options.healthcheck):
            await self._await_health(service, check, process.env)
        program.ended.add_done_callback(partial(self._ended, service))

    async def _await_health(
        self, service: Service, check: HealthCheck, env: Mapping[str, str]
    ) -> None:
        log, ended, said = self._site.log, service.program.ended, Tail(self._site.log.masker)
        passed = asyncio.create_task(
            check.passes(self._site.engine, service.program.container, env, said.take)
        )
        try:
            await asyncio.wait([passed, ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            passed.cancel()
        if ended.done():
            problem = f"exited with status {ended.result()} before it was healthy"
        elif not passed.result():
            problem = f"failed its health check {check.retries} times"
            log.note(f"The health check of {service.name} said:\n{said}")
        else:
            log.note(f"The service {service.name} is healthy")
            return
        log.note(f"The last output of {service.name}:\n{service.output}")
        raise JobError(f"The service {service.name} {problem}. See its output in the log.")

    def _ended(self, service: Service, ended: asyncio.Task[int]) -> None:
        if not ended.cancelled() and not ended.exception() and ended.result() and self._watching:
            self._site.log.warning(
                f"The service {service.name} exited with status {ended.result()}. "
                f"Its last output:\n{service.output}"
            )

    async def _listen(
        self, container: str, image: Image, numbers: list[int]
    ) -> list[socket.socket]:
        enclosure, said = self._enclosure, Tail(self._site.log.masker)
        folder = self._site.folder.create_pipes("ports")
        options = ContainerOptions(user=str(os.getuid()), host_config={"CapDrop": ["ALL"]})
        spec = replace(
            enclosure.spec(image, options),
            network=f"container:{container}",
            binds=[*ports.python_binds(), f"{folder}:{PIPES}:ro"],
        )
        env = {"LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            with socket_address(folder / ports.SOCKET) as address:
                channel.bind(address)
            process = Process(ports.listen_command(numbers), "/", env)
            if await enclosure.run_program(image, spec, process, said.take, ours=True):
                raise JobError(
                    f"Cannot publish the services' ports on localhost: {said}\nGive the job a "
                    "`container`, and reach each service by its name.",
                    Cause.WORKFLOW,
                )
            _, descriptors, _, _ = socket.recv_fds(channel, 1, len(numbers))
        return [socket.socket(fileno=descriptor) for descriptor in descriptors]


def plan_ports(services: Mapping[str, Container]) -> dict[str, list[Port]]:
    wanted: dict[str, list[Port]] = {name: [] for name in services}
    for name, service in services.items():
        for text in service.ports:
            try:
                wanted[name] += ports.parse_ports(text)
            except ValueError as error:
                problem = f"The service {name} has the port {text!r}: {error}."
                raise JobError(problem, Cause.WORKFLOW) from None
    try:
        assigned = iter(ports.assign_ports([port for own in wanted.values() for port in own]))
    except ValueError as error:
        raise JobError(f"Check the services' `ports`: {error}.", Cause.WORKFLOW) from None
    return {name: list(islice(assigned, len(own))) for name, own in wanted.items()}
