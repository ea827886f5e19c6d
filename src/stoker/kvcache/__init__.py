"""Keeps conversations' KV caches: in the engine's slots, and on disk when they must leave those.

`manager` decides what each launch needs for that. `allocator` gives each request a slot, as the
pure table in `slots` decides from the fingerprints in `prompts`; `transfers` saves and restores
slots, and `snapshots` is their folder. `pool` shares one cache between concurrent requests, and
`callers` says whose a conversation is.
"""
