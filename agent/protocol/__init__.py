"""The values and messages that hub, daemon, worker and CLI share."""
