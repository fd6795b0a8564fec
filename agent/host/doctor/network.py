"""Jobs are kept from link-local addresses. It installs the daemon's rules, and sends nothing."""

from collections.abc import AsyncIterator

from agent.config import Settings
from agent.containers import firewall
from agent.host.doctor.findings import Finding, Level, explained, ok, warning


async def check(settings: Settings) -> AsyncIterator[Finding]:
    options = settings.containers
    ranges = ", ".join(map(str, options.blocked_ranges))
    if options.network == "none":
        yield ok("Jobs have no network.")
    elif not ranges:
        yield warning(
            "No address is blocked, so jobs can reach a cloud's metadata service.",
            "On a cloud VM, remove containers.blocked_ranges from the settings.",
        )
    elif await firewall.block(options.blocked_ranges):
        yield ok(f"Firewall rules keep jobs from {ranges}.")
    elif options.waive_block:
        yield warning(
            f"Jobs can reach {ranges}, and containers.waive_block allows that.",
            "On a cloud VM, run the agent as root with iptables installed.",
        )
    else:  # all of a fleet's jobs are other people's
        yield explained(Level.ERROR if settings.hub.url else Level.WARNING, firewall.UNGUARDED, "")
