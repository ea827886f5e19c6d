"""The rules. Each reads the facts of a run, and yields a finding or nothing."""
