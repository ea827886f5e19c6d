"""The doctor says why a model is slow or fails.

Evidence becomes facts, and facts become findings:

    a log ──────── reading, patterns/ ──┐
    this machine ─ machine, live ───────┼─ Run (run) ─ rules, gpu_rules ─ Finding (findings)
    a live engine ─ watch, live ────────┘

`diagnosis` applies the rules and gives the verdict on a log or on two. `report` writes a bug
report, and `speed` holds a model's speed against its own history.

To teach it a new message, add a pattern to `patterns/messages.py` or `patterns/gpu_messages.py`,
and a log that shows it to `tests/doctor/logs/`.
"""
