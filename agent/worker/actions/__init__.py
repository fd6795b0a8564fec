"""What a `uses:` step runs."""
