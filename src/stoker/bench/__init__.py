"""Speed measurements: `stoker bench`, `stoker tune`, and the check before an engine upgrade.

All three take paired samples and judge them with `compare`. The benchmark times whole servers from
the client's side; start at `report.run_benchmark` and the table in `workloads`. The tuner (`tune`)
and the upgrade check (`upgrade`) time bare engines with `trials`.
"""
