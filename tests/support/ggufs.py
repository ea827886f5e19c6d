"""Small GGUF files, written byte by byte so that a test can make them wrong."""

import struct

UINT32, FLOAT32, BOOL, STRING, ARRAY = 4, 6, 7, 8, 9
_KINDS = {bool: (BOOL, "?"), int: (UINT32, "I"), float: (FLOAT32, "f"), str: (STRING, None)}


def string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _plain(value):
    code = _KINDS[type(value)][1]
    return struct.pack(f"<{code}", value) if code else string(value)


def _typed(value):
    if isinstance(value, bytes):
        return value
    if isinstance(value, list):
        kind = _KINDS[type(value[0])][0]
        return struct.pack("<IIQ", ARRAY, kind, len(value)) + b"".join(map(_plain, value))
    return struct.pack("<I", _KINDS[type(value)][0]) + _plain(value)


def gguf(metadata, tensors=(("token_embd.weight", 0),), *, fill=0, elements=64, version=3):
    """Each tensor is a name and a type, and has four bytes an element. Bytes are a raw value."""
    data = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(metadata))
    data += b"".join(string(key) + _typed(value) for key, value in metadata.items())
    for index, (name, kind) in enumerate(tensors):
        data += string(name) + struct.pack("<IQIQ", 1, elements, kind, index * 4 * elements)
    return data + bytes(-len(data) % 32) + bytes([fill]) * (4 * elements * len(tensors))


def model(fill=0, elements=64):
    """Files with another `fill` have other contents."""
    metadata = {"general.architecture": "llama", "llama.context_length": 2048}
    return gguf(metadata, fill=fill, elements=elements)


def projector(fill=0):
    return gguf({"general.architecture": "clip"}, fill=fill)


def shards(prefix, total=3, fill=0):
    """Each shard's contents, by its name."""
    return {
        f"{prefix}-{index + 1:05}-of-{total:05}.gguf": gguf(
            {"split.no": index, "split.count": total, "split.tensors.count": total}
            | ({} if index else {"general.architecture": "llama"}),
            [(f"blk.{index}.weight", 0)],
            fill=fill,
        )
        for index in range(total)
    }


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return [folder / name for name in files]
