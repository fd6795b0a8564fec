"""Keeps room on the host's disks, and has images there before jobs need them."""
