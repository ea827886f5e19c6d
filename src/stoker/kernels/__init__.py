"""stoker's own CPU kernels: their C++ sources, and the Python that compiles and chooses them.

The build hook imports this package before any dependency is installed.
"""
