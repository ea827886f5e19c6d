"""An engine is a program that behaves as llama-server. This package gets, probes and runs them.

`registry` knows the engines and which is in use, and `probe` asks one what it can do. `install`
downloads one and `build` compiles one. `process` runs one for a model.

This file imports nothing: the embedded engine starts inside the package, and would wait for it.
"""
