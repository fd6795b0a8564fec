"""`agent doctor`. A check is one module with a `check` function, and a line in `examine.CHECKS`."""
