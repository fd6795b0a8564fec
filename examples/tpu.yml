# JAX on every chip of a TPU host.
#   agent run examples/tpu.yml --input libtpu=0.0.21
name: tpu
on:
  workflow_dispatch:
    inputs:
      libtpu:
        description: The version of libtpu, if not the one that JAX asks for
        type: string

jobs:
  test:
    runs-on: tpu # or a generation and a number of chips: tpu-v5e-x8
    container: python:3.12
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: python -m pip install "jax[tpu]" pytest
      - if: inputs.libtpu
        run: python -m pip install "libtpu==$VERSION"
        env:
          VERSION: ${{ inputs.libtpu }}
      - run: python -c 'import jax; print(jax.devices("tpu"))'
      - run: python -m pytest
