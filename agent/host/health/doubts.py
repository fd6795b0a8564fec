"""Tells a sick device from a wrong probe, such as one whose JAX is for another vendor.

A probe that has never passed on this host takes out one device at most. It is then tried on the
others, one by one. If one passes, the probe is sound. While none does, the probe is the suspect.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import structlog

from agent.devices import verdict
from agent.host.health.probes import Outcome
from agent.host.health.roster import Slot
from agent.protocol.devices import Vendor

log = structlog.get_logger()


class Doubts:
    def __init__(self) -> None:
        self.notes: dict[Vendor, str] = {}  # for the operator
        self._pardoned: dict[Vendor, set[Slot]] = defaultdict(set)

    def cannot_run(self, vendor: Vendor, why: str) -> None:
        self.notes[vendor] = f"The probe cannot run: {why.rstrip('.')}. {_check(vendor)}"

    def settle(self, probed: Sequence[Slot], others: Sequence[Slot], outcome: Outcome) -> None:
        """Brings up to date the records of these devices, and of the vendor's `others`."""
        vendor = probed[0].device.vendor
        pardoned = self._pardoned[vendor]
        doubted = [s for s in others if s.record.quarantine and s.record.quarantine.doubted]
        self.notes.pop(vendor, None)
        if outcome.proven:
            for slot in doubted:
                slot.record = verdict.confirmed(slot.record)
            for slot in pardoned:
                slot.record = replace(slot.record, suspicion="It failed the probe before.")
            for slot in probed:
                slot.record = verdict.after_probe(slot.record, outcome.failure)
            pardoned.clear()
            return

        if doubted or pardoned:
            pardoned.update(doubted, probed)
            for slot in doubted:
                slot.record = replace(slot.record, quarantine=None)
            names = ", ".join(sorted(slot.device.id for slot in pardoned))
            self.notes[vendor] = (
                f"The probe has failed on {names} and passed on none, so the probe is the likely "
                f"cause, and they stay in service. {(outcome.failure or '').rstrip('.')}. "
                f"{_check(vendor)}"
            )
            log.error("probe_distrusted", devices=names, failure=outcome.failure)
        for slot in probed:
            failure = None if pardoned else outcome.failure
            slot.record = verdict.after_probe(slot.record, failure, doubted=True)
        untried = [
            s for s in others if not (s in pardoned or s.record.quarantine or s.record.suspicion)
        ]
        if witness := max(untried, key=lambda slot: slot.vacant, default=None):
            why = f"The probe failed on {probed[0].device.id}, and has yet to pass anywhere."
            witness.record = replace(witness.record, suspicion=why)


def _check(vendor: Vendor) -> str:
    return f"Check health.probes.{vendor}."
