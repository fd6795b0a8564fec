"""The HTTP API. Handlers are thin: they check the caller, and run a transaction."""
