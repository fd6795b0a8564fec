import os
import subprocess
import sys

# The real JAX, with a compiler whose programs are off by one in one place on the last device.
FAULTY = """
import jax, runpy
jit = jax.jit
jax.jit = lambda f: lambda x: jit(f)(x).at[3, 5].add(x.device == jax.devices()[-1])
runpy.run_module("agent.host.health.xla_probe", run_name="__main__")
"""


def test_one_wrong_value_on_one_device_fails():
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    env |= {"PROBE_PLATFORM": "cpu", "PROBE_DEVICES": "2"}
    argv = [sys.executable, "-c", FAULTY]
    done = subprocess.run(argv, env=os.environ | env, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.endswith("1 got 1 of 65536 values wrong.\n")
