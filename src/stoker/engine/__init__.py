"""An engine is a program that behaves as llama-server. This package gets, probes and runs them.

`registry` knows the engines and which is in use. `programs` finds the files of one, and `probe`
asks it what it can do. `install` downloads one, `build` compiles one, and `process` runs one.
`client` talks to a running one, in the terms of `protocol`, and `quirks` lists its known faults.
`advisor` gets one for a GPU on the first run, and says when another would be faster.

This file imports nothing: the embedded engine starts inside the package, and would wait for it.
"""
