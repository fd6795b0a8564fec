"""The daemon, which owns a host's devices and looks after its workers."""
