"""The patterns that turn the lines of a log into facts.

`matching` says how a pattern and its handler are written. `loading`, `devices`, `requests`, `host`
and `gpu_tools` read values, with the help of `values`. `messages` and `gpu_messages` list the
errors and other messages by meaning.
"""
