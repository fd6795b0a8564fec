"""Accelerators: finding them, choosing among them, and what a container needs to use them."""
