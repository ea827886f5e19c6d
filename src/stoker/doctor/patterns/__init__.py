"""The patterns that turn the lines of a log into facts, by subject.

`matching` says how a pattern is written, and `log` holds the state that the handlers share.
"""
