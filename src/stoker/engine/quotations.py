"""Where llama.cpp quotes a request or a reply in its log, which it does when one is at fault."""

import re

_QUOTING = (
    # An error's own words go up to its first colon or quote. Those of Vulkan quote nothing.
    rb"""(?:got exception: (?:\{.{0,80}?"message":")?+|task id = -?\d+, error: """
    rb"""|(?:pre|post)_decode\(\) failed: )(?!vk::)[^:'"`\n]*[:'"`]""",
    rb"error parsing grammar:",
    rb"unsupported grammar:",
    rb"got another exception:",
    rb"Ignoring (?:non-text )?content part(?: type)?:",
    rb"unable to match sampler by name",
    rb"downloading image from",
    rb"error initializing grammar sampler for grammar:",
    rb"JSON schema conversion was incomplete:",
    rb"unparsed [^\n:]{0,40} output:",
    rb"Failed to parse input at pos \d+:",
    rb"after accepting piece:",
    rb"Tool call mismatch:",
    rb"failed to apply template:",
)
# A quotation may have many lines. It ends where the engine's next entry, or a crash, begins.
_ENTRY = (
    rb"(?:\x1b\[[\d;]*m)*(?:\d+\.\d\d\.\d{3}\.\d{3}\b|(?:srv|slot|que|res) +\w+: "
    rb"|\S+:\d+: GGML_ASSERT|terminate called)"
)
_QUOTES = re.compile(b"|".join(_QUOTING))
_BEGINS_ENTRY = re.compile(_ENTRY)


class Quotations:
    """Takes them out of a log's lines, which it must be given in order."""

    def __init__(self) -> None:
        self._is_inside = False

    def removed_from(self, line: bytes) -> bytes:
        if self._is_inside and not _BEGINS_ENTRY.match(line):
            return b""
        found = _QUOTES.search(line)
        self._is_inside = found is not None
        return line[: found.end()] + b"***\n" if found else line
