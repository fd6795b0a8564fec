# PyTorch on one AMD GPU, and on two if that passes. The second job holds no GPU while it waits.
#   agent run examples/amd.yml
name: amd
on: push

jobs:
  one-gpu:
    runs-on: amd # or a model or an architecture: amd-w7900, gfx942
    container: rocm/pytorch:latest # it needs no --device or --group-add
    timeout-minutes: 30
    steps: &steps
      - uses: actions/checkout@v4
      - run: python -m pip install pytest
      - run: python -c 'import torch; print(torch.cuda.device_count(), torch.cuda.get_device_name())'
      - run: python -m pytest

  two-gpus:
    needs: one-gpu
    runs-on: amd-x2
    container: rocm/pytorch:latest
    timeout-minutes: 30
    steps: *steps
