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


def install() -> None:
    """It must come before a model loads. `stoker.engine.kernels` reads the line that it prints."""
    if path := os.environ.get(KERNEL_LIBRARY):
        refusal = _refusal(path)
        outcome = f"stock, because {refusal}" if refusal else f"running {path}"
        print(f"stoker kernels: {outcome}", file=sys.stderr, flush=True)


def _refusal(path: str) -> str:
    try:
        function = ctypes.CDLL(path).stoker_kernels_install
    except (OSError, AttributeError) as error:
        return str(error)
    function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_char_p
    return os.fsdecode(function(ctypes.CDLL(xllamacpp.xllamacpp.__file__)._handle) or b"")


if __name__ == "__main__":
    install()
    sys.exit(main(sys.argv[1:]))
