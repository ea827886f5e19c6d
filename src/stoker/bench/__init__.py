"""Speed measurements: `stoker bench`, `stoker tune`, and the check before an engine upgrade.

All three take paired samples and judge them with `compare`. The tuner (`tune`) and the upgrade
check (`upgrade`) time bare engines with `trials`. `bandwidth` predicts a speed without a trial.

The benchmark times whole `servers` from the client's side. Start at `benchmark.run_benchmark`,
which runs rows of the table in `workloads` and returns a `report`, for `render` to show.
"""
