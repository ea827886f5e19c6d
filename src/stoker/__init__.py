"""Run language models on your own machines, on llama.cpp.

The command line and the HTTP routes are the interface. Of the Python package only the names in
`__all__` are public; every submodule is internal.
"""

__version__ = "0.2.0"
__all__ = ["__version__"]
