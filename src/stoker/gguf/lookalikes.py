"""What a file really is, when it is not the GGUF that its name promises."""

import re

HEAD_BYTES = 512
_AGAIN = "Download it again."
_NEWER = "Get a current GGUF of the model, or import its safetensors."

# Matched against the first bytes; each text completes "FILE ...".
_LOOKALIKES = (
    (rb"\Z", f"is empty. {_AGAIN}"),
    (rb"(G|GG|GGU|GGUF.{0,3})\Z", f"is truncated: it ends inside its header. {_AGAIN}"),
    (rb"GGUF\x01\0\0\0", f"is GGUF version 1, which llama.cpp no longer reads. {_NEWER}"),
    (
        rb"GGUF\0\0\0[^\0]",
        "is a big-endian GGUF, made for IBM Z. Get the little-endian file of the model.",
    ),
    (rb"GGUF[^\0]\0\0\0", "has a GGUF version newer than 3. Upgrade stoker."),
    (rb"GGUF", f"is damaged: its GGUF version is not a known one. {_AGAIN}"),
    (rb"lmgg|fmgg|tjgg|algg", f"is in the old GGML format, which GGUF replaced. {_NEWER}"),
    (
        rb".{4}\0{4}\{",
        "holds safetensors, not GGUF. Run `stoker import FOLDER NAME` on the folder that has "
        "the .safetensors files and config.json.",
    ),
    (
        rb"PK\x03\x04|\x80[\x02-\x05]",
        "is a zip archive or a PyTorch checkpoint, not GGUF. Unpack it, or get a GGUF or "
        "safetensors of the model.",
    ),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ", "is a compressed archive, not GGUF. Unpack it first."),
    (rb"\0{16}", f"starts with zeros, as an unfinished download does. {_AGAIN}"),
)
_TEXT_LOOKALIKES = (
    (
        rb"version https://(git-lfs|hawser)",
        "is a Git LFS pointer, not the model itself. Run `git lfs pull` in its repository, or "
        "use `stoker pull`.",
    ),
    (
        rb"<[!?a-z]",
        "is an HTML page, not a model. Download the file itself (on Hugging Face, the link with "
        "/resolve/ in place of /blob/), or use `stoker pull`.",
    ),
    (rb"\{\s*\"", f"is JSON, not a model; it may be a server's error message. {_AGAIN}"),
)


def describe_lookalike(head: bytes) -> str:
    for pattern, description in _LOOKALIKES:
        if re.match(pattern, head, re.DOTALL):
            return description
    # Text shows through any byte order mark, and through UTF-16 once the zeros are gone.
    text = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe").lstrip().lower()
    for pattern, description in _TEXT_LOOKALIKES:
        if re.match(pattern, text):
            return description
    return "is not a GGUF file: it does not start with GGUF. Check the path, or download it again."
