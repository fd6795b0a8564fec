"""Takes jobs from GitHub, through one runner scale set for each profile.

    GitHub ──▶ listener ──▶ ledger ◀── registrar ◀── a worker that has its lease
      ▲           ▲           │
      │           └ capacity ─┤
      └──── removals ────── scaler ──▶ runner jobs in the hub's queue

Only the elected hub listens and scales. Any hub registers runners.
"""
