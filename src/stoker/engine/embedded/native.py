"""llama-server's own argument parser, which the wheel exports but does not wrap.

This is private ABI, so it is used only with the wheel that it was checked against.
"""

import ctypes
import os
from collections.abc import Sequence

import xllamacpp

CHECKED_VERSION = "2026.10.11549"
# common_params_parse(int, char **, common_params &, llama_example, void (*)(int, char **))
_PARSE = "_Z19common_params_parseiPPcR13common_params13llama_examplePFviS0_E"
_COMMON_INIT = "_Z11common_initv"
_LLAMA_EXAMPLE_SERVER = 12


def load() -> ctypes.CDLL | None:
    """None where the parser is not exported (Windows) or the wheel is another one."""
    if xllamacpp.__version__ != CHECKED_VERSION or not _layout_is_as_expected():
        return None
    library = ctypes.CDLL(xllamacpp.xllamacpp.__file__)
    return library if hasattr(library, _PARSE) and hasattr(library, _COMMON_INIT) else None


def parse(library: ctypes.CDLL, arguments: Sequence[str], params: xllamacpp.CommonParams) -> bool:
    """Fills `params`, or prints why not. For `--help` and the like it ends the process."""
    words = [b"llama-server", *map(os.fsencode, arguments)]
    argv = (ctypes.c_char_p * (len(words) + 1))(*words, None)
    library[_COMMON_INIT]()
    function = library[_PARSE]
    function.restype = ctypes.c_bool
    struct = ctypes.c_void_p(_struct_address(params))
    return bool(function(len(words), argv, struct, _LLAMA_EXAMPLE_SERVER, None))


def _struct_address(params: xllamacpp.CommonParams) -> int:
    """The C++ struct follows the Python object's header."""
    return id(params) + object.__basicsize__


def _layout_is_as_expected() -> bool:
    params = xllamacpp.CommonParams()
    params.n_predict, params.n_ctx = first_fields = [0x1234567, 0x7654321]
    return list((ctypes.c_int32 * 2).from_address(_struct_address(params))) == first_fields
