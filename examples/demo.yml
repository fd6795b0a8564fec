# Three jobs that each want a GPU of their own. On a host with two, the third waits its turn.
name: demo
on: push

defaults:
  run:
    shell: sh

jobs:
  unit-tests:
    runs-on: gpu
    steps: &steps
      - name: List the device nodes that this job can see
        run: find /dev -type c | grep -E 'kfd|dri|nvidia|accel|vfio' | sort | xargs
      - name: Hold the device for a while
        run: sleep 4

  model-tests:
    runs-on: gpu
    steps: *steps

  benchmarks:
    runs-on: gpu
    steps: *steps
