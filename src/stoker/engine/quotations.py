"""Where llama.cpp quotes a request or a reply in its log, which it does when one is at fault."""

import re

_QUOTING = (
    # An error's own words go up to its first colon or quote. Those of Vulkan quote nothing.
    rb"""(?:got exception: (?:\{.{0,80}?"message":")?+|task id = -?\d+, error: """
    rb"""|post_decode\(\) failed: )(?!vk::)[^:'"`\n]*[:'"`]""",
    rb"error parsing grammar:",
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
_QUOTATION = re.compile(rb"(%b)(.*(?:\n(?!%b).*)*+)" % (b"|".join(_QUOTING), _ENTRY))
_STARS = bytes(byte if byte == ord("\n") else ord("*") for byte in range(256))


def masked(output: bytes) -> tuple[bytes, int]:
    """The same number of bytes, and how many of them no further output could change."""
    settled = output.rfind(b"\n") + 1

    def mask(found: re.Match[bytes]) -> bytes:
        nonlocal settled
        if found.end() == len(output):
            settled = min(settled, found.start())
        return found[1] + found[2].translate(_STARS)

    return _QUOTATION.sub(mask, output), settled
