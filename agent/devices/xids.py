"""What NVIDIA's Xid errors say about the GPU. Those that a program causes by itself say nothing."""

from agent.protocol.health import Sign, Signal

# An engine exception, a page fault and the like; and reports that other readings follow up.
_HARMLESS = {8, 13, 31, 32, 43, 45, 68, 69, 63, 92, 154}
_NVLINK_BY_SEVERITY = range(144, 151)
_KNOWN = {
    46: (Sign.WEDGED, "the GPU stopped processing"),
    48: (Sign.DAMAGED, "a double-bit memory error"),
    62: (Sign.WEDGED, "a micro-controller halted"),
    64: (Sign.DAMAGED, "a memory row could not be remapped"),
    74: (Sign.WEDGED, "an NVLink error"),
    79: (Sign.WEDGED, "the GPU fell off the bus"),
    94: (Sign.GLITCH, "a contained memory error"),
    95: (Sign.DAMAGED, "an uncontained memory error"),
    109: (Sign.SUSPECT, "a context switch timed out"),
    110: (Sign.WEDGED, "a security fault"),
    119: (Sign.WEDGED, "the GPU's system processor timed out"),
    120: (Sign.WEDGED, "an error in the GPU's system processor"),
    136: (Sign.WEDGED, "an NVLink failed to train"),
    140: (Sign.DAMAGED, "an unrecovered memory error"),
    143: (Sign.WEDGED, "the GPU failed to initialise"),
}


def xid_signal(xid: int, details: str = "") -> Signal | None:
    """`details` is the rest of its line in the kernel's log. NVML's events have none."""
    if xid in _HARMLESS or (xid in _NVLINK_BY_SEVERITY and " Nonfatal " in details):
        return None
    if xid in _NVLINK_BY_SEVERITY and " Fatal " in details:
        return Signal(Sign.WEDGED, f"Xid {xid}, a fatal NVLink error.")
    if xid not in _KNOWN:
        return Signal(Sign.SUSPECT, f"Xid {xid}.")
    sign, meaning = _KNOWN[xid]
    return Signal(sign, f"Xid {xid}, {meaning}.")
