"""Makes the devices of a simulated host ill, and well again, under a running agent."""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import contextmanager

from agent.devices.discovery import discover
from agent.protocol.devices import DeviceOptions
from tests.support.hosts import pci_folder


class Faults:
    """Make it while the host is whole. Devices are named by id; NVIDIA hosts need their `nvml`."""

    def __init__(self, root, nvml=None):
        self.root = root
        self.devices = {device.id: device for device in discover(root, DeviceOptions()).devices}
        self._nvml = nvml
        self._sequence = 0

    # Any vendor

    def kernel_says(self, *messages):
        with (self.root / "dev/kmsg").open("a") as log:
            for message in messages:
                self._sequence += 1
                log.write(f"3,{self._sequence},{self._sequence * 1500},-;{message}\n")
                log.write(" SUBSYSTEM=pci\n")

    def reboot(self):
        """Call it while no daemon runs."""
        self._write(self.root / "proc/sys/kernel/random/boot_id", uuid.uuid4())
        (self.root / "dev/kmsg").unlink(missing_ok=True)
        self._sequence = 0

    def uncorrectable_errors(self, id, count):
        if self.devices[id].vendor == "nvidia":
            self.nvml(id, uncorrected=count)
        else:
            self.sysfs(id, "ras/umc_err_count", f"ue: {count}\nce: 0")

    def load(self, id, mib, percent=0):
        """Memory that is in use with no holder has leaked."""
        if self.devices[id].vendor == "nvidia":
            self.nvml(id, used_mib=mib, busy=percent)
        else:
            self.sysfs(id, "mem_info_vram_used", mib << 20)
            self.sysfs(id, "gpu_busy_percent", percent)

    @contextmanager
    def hung(self, id):
        """Reads of a GPU block."""
        if self.devices[id].vendor == "nvidia":
            self.nvml(id, all="hang")
            try:
                yield
            finally:
                self.nvml(id, all=None)
            return
        with blocking(pci_folder(self.root, self.devices[id].pci) / "gpu_busy_percent"):
            yield

    @contextmanager
    def node_missing(self, id):
        with self._hidden(self._node(id)):
            yield

    @contextmanager
    def unplugged(self, id):
        device = self.devices[id]
        nodes = (self.root / "sys/class/kfd/kfd/topology/nodes").glob("*/properties")
        minor = f"drm_render_minor {device.nodes[0].rpartition('D')[2]}\n"
        kfd = [file.parent for file in nodes if minor in file.read_text()]
        with self._hidden(self.root / "sys/bus/pci/devices" / device.pci, self._node(id), *kfd):
            yield

    @contextmanager
    def holder(self, id, command="trainer"):
        """A real process that has the device's node open. Yields its pid."""
        # O_PATH, because no driver is behind the node.
        script = (
            "import os, sys; os.open(sys.argv[1], os.O_PATH)\n"
            "with open('/proc/self/comm', 'w') as comm: comm.write(sys.argv[2])\n"
            "print(flush=True); sys.stdin.read()"
        )
        argv = [sys.executable, "-S", "-c", script, self._node(id), command]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            entry = self.root / f"proc/{process.pid}"
            entry.parent.mkdir(exist_ok=True)
            entry.symlink_to(f"/proc/{process.pid}")
            try:
                yield process.pid
            finally:
                entry.unlink()

    # AMD

    def sysfs(self, id, file, value):
        self._write(pci_folder(self.root, self.devices[id].pci) / file, value)

    def amdgpu_says(self, id, *messages):
        self.kernel_says(*(f"amdgpu {self.devices[id].pci}: amdgpu: {text}" for text in messages))

    def failed_reset(self, id):
        self.amdgpu_says(id, "GPU reset begin!", "GPU reset(1) failed")

    # NVIDIA

    def nvml(self, id, **values):
        """See `IDLE_H100` for the keys. None removes one."""
        gpu = self._gpu(id)
        gpu |= values
        for key in (key for key, value in values.items() if value is None):
            del gpu[key]
        self._nvml.save()

    def xid(self, id, number, details="pid=4242, name=python3", *, log=True, event=True):
        if log:
            self.kernel_says(f"NVRM: Xid (PCI:{self.devices[id].pci[:-2]}): {number}, {details}")
        if event:
            self.nvml(id, xids=f"{self._gpu(id)['xids']} {number}")

    # TPU, with the accel driver

    def accel(self, id, **files):
        """Such as `status="DEAD"`."""
        for name, value in files.items():
            self._write(self.root / "sys/class/accel" / self._node(id).name / name, value)

    def _gpu(self, id):
        return next(gpu for gpu in self._nvml.gpus if gpu["uuid"] == self.devices[id].uuid)

    def _node(self, id):
        return self.root / self.devices[id].nodes[0].lstrip("/")

    def _write(self, path, value):
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := self.root / "draft").write_text(f"{value}\n")
        draft.replace(path)

    @contextmanager
    def _hidden(self, *paths):
        (attic := self.root / f"attic-{uuid.uuid4()}").mkdir()
        for number, path in enumerate(paths):
            path.rename(attic / str(number))
        try:
            yield
        finally:
            for number, path in reversed(list(enumerate(paths))):
                (attic / str(number)).rename(path)
            shutil.rmtree(attic)


@contextmanager
def blocking(file):
    """Whoever reads the file waits, as on a driver that hangs."""
    content, draft = file.read_bytes(), file.with_suffix(".draft")
    os.mkfifo(draft)
    writer = os.open(draft, os.O_RDWR)
    draft.replace(file)
    try:
        yield
    finally:
        draft.write_bytes(content)
        draft.replace(file)
        os.write(writer, content)
        os.close(writer)
