"""The commands and their rendering. Each command imports only what it needs."""
