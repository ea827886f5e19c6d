"""The embedded engine runs here with stoker's CPU kernels, if stoker has named their library.

This lies outside `embedded`, whose files are the engine's identity: a change to them discards
every saved conversation.
"""

import ctypes
import os
import sys

import xllamacpp

from stoker.engine.embedded.__main__ import main
from stoker.engine.environment import KERNEL_LIBRARY
from stoker.engine.loader import install_kernels


def install() -> None:
    """Installs the kernels before a model loads, and prints a line for `engine.kernels` to read."""
    if path := os.environ.get(KERNEL_LIBRARY):
        refusal = _refusal(path)
        outcome = f"stock, because {refusal}" if refusal else f"running {path}"
        print(f"stoker kernels: {outcome}", file=sys.stderr, flush=True)


def _refusal(path: str) -> str:
    try:
        return install_kernels(ctypes.CDLL(path), ctypes.CDLL(xllamacpp.xllamacpp.__file__))
    except (OSError, AttributeError) as error:
        return str(error)


if __name__ == "__main__":
    install()
    sys.exit(main(sys.argv[1:]))
