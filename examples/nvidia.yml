# PyTorch on one NVIDIA GPU and on two. A newer run of a branch cancels the older one.
#   agent run examples/nvidia.yml --matrix gpus=1
name: nvidia
on: push

concurrency:
  group: nvidia-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      matrix:
        gpus: [1, 2]
    runs-on: nvidia-x${{ matrix.gpus }} # or with a model: nvidia-h100-x2
    container: pytorch/pytorch:2.7.1-cuda12.8-cudnn9-runtime # it needs no --gpus
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: nvidia-smi --list-gpus
      - run: python -m pip install pytest
      - run: python -m pytest
