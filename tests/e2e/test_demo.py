"""`make demo` is the first thing that a new user runs."""

import os
import re
import subprocess
from pathlib import Path

DEMO = Path(__file__).resolve().parents[2] / "scripts" / "demo"


def test_the_demo_shows_the_leases_and_cleans_up(engine, tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([DEMO], env=env, capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "leased" in done.stdout
    assert len(re.findall(r"^.*/dev/\w.*$", done.stdout, re.M)) == 3
    assert list(tmp_path.iterdir()) == []
