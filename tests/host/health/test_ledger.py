from dataclasses import replace

import pytest

from agent.devices.verdict import Quarantine, Record, Until
from agent.host.health.ledger import Entry, Ledger, reconcile
from agent.protocol.devices import Device
from agent.protocol.errors import UsageError

CARD = Device(
    id="amd-13",
    vendor="amd",
    model="AMD Instinct MI300X",
    arch="gfx942",
    memory_bytes=1,
    pci="0000:13:00.0",
    numa=0,
    nodes=("/dev/dri/renderD128",),
    uuid="aa",
)
SICK = Record(quarantine=Quarantine("Bad memory.", Until.RELEASED))
KNOWN = [Entry(CARD, SICK)]


@pytest.mark.parametrize("change", [{"id": "amd-13-p1"}, {"id": "amd-23", "pci": "0000:23:00.0"}])
def test_a_record_follows_its_silicon(change):
    device = replace(CARD, **change)
    assert reconcile([device], KNOWN, set()) == [Entry(device, SICK)]


def test_a_new_card_in_the_slot_starts_clean():
    new = replace(CARD, uuid="bb")
    assert reconcile([new], KNOWN, set()) == [Entry(new, Record())]


def test_a_broken_device_keeps_its_identity():
    broken = replace(CARD, model="AMD GPU", uuid=None, fault="No driver.")
    assert reconcile([broken], KNOWN, set()) == [Entry(replace(CARD, fault="No driver."), SICK)]


async def test_each_root_has_a_ledger_of_its_own(tmp_path):
    await Ledger(tmp_path, tmp_path / "a").save(KNOWN)
    assert Ledger(tmp_path, tmp_path / "b").load() == []
    assert Ledger(tmp_path, tmp_path / "a").load() == KNOWN


async def test_a_failed_write_is_tried_again(tmp_path):
    ledger = Ledger(state := tmp_path / "state", tmp_path)
    await ledger.save(KNOWN)
    state.mkdir()
    await ledger.save(KNOWN)
    assert Ledger(state, tmp_path).load() == KNOWN


async def test_a_damaged_file_is_not_taken_for_a_healthy_host(tmp_path):
    await Ledger(tmp_path, tmp_path).save(KNOWN)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(UsageError, match=f"{file}: it is damaged. Remove it"):
        Ledger(tmp_path, tmp_path).load()
