"""The module that serves each vendor."""

from agent.devices import amd, nvidia, tpu
from agent.devices.backend import Backend
from agent.protocol.devices import Vendor

BACKENDS: dict[Vendor, Backend] = {"google": tpu, "amd": amd, "nvidia": nvidia}
