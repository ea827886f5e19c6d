"""Loads models on demand, leases their engines to requests, and unloads them.

A request asks the `Runtime` for a `Lease`. The runtime finds a `Launch` that serves it or has the
`Launcher` plan one, and queues a ticket in the pure `Scheduler` (`state`), which says when to
load, grant and stop. Each loaded model has a `Supervisor`, which starts its engine, retries a
failed load and stops it again, and an `Instance`, which is the running engine.
"""
