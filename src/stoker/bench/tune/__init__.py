"""Finds the settings with which one model is fastest for its user, on this machine.

`tuner.tune` runs it all. `setups` lists the changes worth trying and plans a launch for each, and
`search` keeps those that shorten the model's typical request.
"""
