"""The agent's own probe. It runs in a container, as `python3 -c`, and never in the agent."""

import os
import sys

CANNOT_RUN = 125
SIZE = 256


def main() -> str | int:
    try:
        import jax
        import numpy as np
    except ImportError as error:
        print(f"The image has no JAX: {error}.")
        return CANNOT_RUN

    platform, count = os.environ["PROBE_PLATFORM"], int(os.environ["PROBE_DEVICES"])
    devices = jax.local_devices()
    if devices[0].platform != platform:
        return f"JAX runs on {devices[0].platform}, and not on {platform}."
    if len(devices) != count:
        return f"The number of JAX's devices is {len(devices)}, and not {count}."

    # Small whole numbers are exact even in bfloat16, so any difference is an error.
    matrix = (np.arange(SIZE * SIZE).reshape(SIZE, SIZE) % 7 - 3).astype(np.float32)
    expected = matrix @ matrix.T + matrix
    program = jax.jit(lambda x: x @ x.T + x)
    for device in devices:
        result = program(jax.device_put(matrix, device))
        if result.devices() != {device}:
            return f"The program for {device} ran elsewhere."
        if wrong := np.count_nonzero(np.asarray(result) != expected):
            return f"{device} got {wrong} of {expected.size} values wrong."
    print(f"{count} x {platform} computed correctly.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
