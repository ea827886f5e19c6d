"""Drops most checkpoints from a saved slot of a hybrid or sliding-window model.

Such a model can go on only from its last token or from a checkpoint, which is a copy of the state
that cannot be rewound. Each turn adds two or three, and the engine appends them all to its file.
"""

import os
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

from stoker.units import MIB

# The first two are at the end of the system prompt, and the last two before the latest reply.
_AT_EACH_END = 2
FEWEST_KEPT = 2 * _AT_EACH_END
SPACING = 8192
"""The tokens between the others that are kept, for a client that edits earlier turns."""

# The layout is that of `save_slot_checkpoints` in llama.cpp's server-context.cpp.
_LIST = b"SCKP\1\0\0\0"
_DRAFT_STATE = b"SDFT"
_COUNT, _POSITION, _LENGTH = struct.Struct("<I"), struct.Struct("<q8x"), struct.Struct("<Q")
_BUFFERS = 3


class _Checkpoint(NamedTuple):
    tokens: int
    start: int
    end: int


def thin_checkpoints(path: Path) -> None:
    """Rewrites the file in place. One of another layout is left as it is."""
    with path.open("r+b") as file:
        size, found = path.stat().st_size, list[_Checkpoint]()
        offset = 0
        while not found and (offset := _after(file, _LIST, offset)):
            found = _read_list(file, offset, size)
        if len(kept := _worth_keeping(found)) == len(found):
            return
        file.seek(offset)
        offset += file.write(_COUNT.pack(len(kept)))
        for start, end in (*((each.start, each.end) for each in kept), (found[-1].end, size)):
            _move(file, start, end, offset)
            offset += end - start
        file.truncate(offset)


def _worth_keeping(checkpoints: list[_Checkpoint]) -> list[_Checkpoint]:
    kept, others = checkpoints[:_AT_EACH_END], checkpoints[_AT_EACH_END:]
    for checkpoint in others[:-_AT_EACH_END]:
        if checkpoint.tokens > kept[-1].tokens + SPACING:
            kept.append(checkpoint)
    return kept + others[-_AT_EACH_END:]


def _after(file: BinaryIO, marker: bytes, offset: int) -> int:
    """Returns where the next marker ends, or 0. Nothing in the file says where the list is."""
    file.seek(offset)
    while len(block := file.read(MIB)) >= len(marker):
        if (at := block.find(marker)) >= 0:
            return file.tell() - len(block) + at + len(marker)
        file.seek(1 - len(marker), os.SEEK_CUR)
    return 0


def _read_list(file: BinaryIO, offset: int, size: int) -> list[_Checkpoint]:
    """Returns none unless the lengths add up, since the marker may be chance bytes of the state."""

    def read(field: struct.Struct) -> int:
        return int(field.unpack(file.read(field.size))[0])

    found = []
    file.seek(offset)
    try:
        for _ in range(read(_COUNT)):
            start, tokens = file.tell(), read(_POSITION)
            for _ in range(_BUFFERS):
                if (length := read(_LENGTH)) > size - file.tell():
                    return []
                file.seek(length, os.SEEK_CUR)
            found.append(_Checkpoint(tokens, start, file.tell()))
    except struct.error:
        return []
    return found if file.read(len(_DRAFT_STATE)) in (b"", _DRAFT_STATE) else []


def _move(file: BinaryIO, start: int, end: int, target: int) -> None:
    for offset in range(start, end, MIB) if target < start else ():
        file.seek(offset)
        block = file.read(min(MIB, end - offset))
        file.seek(target + offset - start)
        file.write(block)
