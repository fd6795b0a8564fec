"""What the agent says to systemd, and takes from it."""
