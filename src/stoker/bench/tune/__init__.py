"""Finds the settings with which one model is fastest for its user, on this machine.

`tuner.tune` runs it all. `candidates` lists the values worth trying, `setups` plans a launch for
each, `harness` runs trials on them, and `search` keeps those that shorten a request of the `mix`.
"""
