# Two versions of Python, with no accelerator. On a GPU host, the GPUs stay free for other jobs.
#   agent run examples/cpu.yml
name: cpu
on: push

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12"]
    runs-on: ubuntu-latest
    container: python:${{ matrix.python }}
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - run: python -m pip install pytest
      - run: python -m pytest
