"""Presets: files of `KEY=value` lines in the format of Loki, and its rules for their keys.

file.py reads the file and keys.py types each key. rules.py then decides, once for a launch, which
keys can be honoured with this model, machine and engine. Its rules read the `Inputs` of inputs.py,
and most are in caches.py, gpus.py and speculation.py.
"""
