"""Puts stoker's CPU kernels into an engine as it starts, without changing the engine itself."""

import ctypes
import os


def install_kernels(kernels: ctypes.CDLL, engine: ctypes.CDLL) -> str:
    """Makes the engine's ggml use the kernels. Returns why they refused it, or else no text."""
    function = kernels.stoker_kernels_install
    function.argtypes, function.restype = [ctypes.c_void_p], ctypes.c_char_p
    return os.fsdecode(function(engine._handle) or b"")
