"""One process per job: its containers, steps, log and halts."""
