"""GitHub's workflow language: parsing, expressions and planning. Pure: no I/O."""
