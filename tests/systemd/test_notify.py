import asyncio
import secrets
import socket

import pytest

from agent.systemd import notify


@pytest.mark.parametrize("abstract", [False, True])
async def test_the_watchdog_is_fed_only_after_progress(tmp_path, monkeypatch, abstract):
    address = f"@{secrets.token_hex(8)}" if abstract else str(tmp_path / "notify")
    monkeypatch.setenv("NOTIFY_SOCKET", address)
    monkeypatch.setattr(notify, "REPORT_SECONDS", 0.01)
    ticks = iter([1, 2, 2, 2, 3])
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address.replace("@", "\0"))
        manager.setblocking(False)
        task = asyncio.create_task(notify.report(lambda: "a\nMAINPID=1", lambda: next(ticks, 3)))
        heard = [await asyncio.get_running_loop().sock_recv(manager, 4096) for _ in range(5)]
        task.cancel()

    assert heard[0] == b"READY=1\nSTATUS=a MAINPID=1\nWATCHDOG=1"
    assert [b"WATCHDOG" in message for message in heard] == [True, True, False, False, True]
