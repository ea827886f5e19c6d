"""What stoker reads from a Jinja template and its errors. The engine renders it."""

import re

_THINKS = re.compile(
    r"</[\w:]*think>|\[/THINK\]|END_THINKING|<\|channel\|>|enable_thinking|reasoning_content"
)
_TRACE = re.compile(
    r"(?:While executing \w+ at line .*?\nError: |Error executing \w+ at position \d+: "
    r"|(?=Jinja Exception: ))(?P<raised>Jinja Exception: )?(?P<reason>.*)",
    re.DOTALL,
)


def capabilities(source: str) -> frozenset[str]:
    shown = {"tools": "tools" in source, "thinking": _THINKS.search(source)}
    return frozenset(name for name, found in shown.items() if found)


def plain_error(message: str) -> str | None:
    """Returns a template's error without the engine's trace, or None for any other message."""
    if not (found := _TRACE.search(message)):
        return None
    verb = "refuses" if found["raised"] else "cannot render"
    return f"The model's chat template {verb} this chat: {found['reason'].strip()}"
