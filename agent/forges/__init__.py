"""Connectors, which take jobs from a forge's queue into the hub's. They run inside a hub."""
