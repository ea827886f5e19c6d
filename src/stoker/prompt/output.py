"""Reads thinking and tool calls out of what a model writes after a Go template's prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.prompt.template import Template
from stoker.prompt.thinking import ThinkingSplitter
from stoker.prompt.tool_calls import CallFinder, ToolCall

__all__ = ["OutputParser", "Parsed", "ToolCall"]


@dataclass(frozen=True)
class Parsed:
    thinking: str = ""
    content: str = ""
    calls: tuple[ToolCall, ...] = ()


class OutputParser:
    """For one reply. The pieces add up to the same whole however the text is split."""

    def __init__(
        self, template: Template, *, prompt: str, tools: Sequence[Mapping[str, Any]], thinks: bool
    ) -> None:
        self._splitter = self._finder = None
        if thinks and template.thinking_tags:
            opened = prompt.rstrip().endswith(template.thinking_tags[0])
            self._splitter = ThinkingSplitter(*template.thinking_tags, opened=opened)
        offered = ((tool.get("function") or {}).get("name") for tool in tools)
        if names := [name for name in offered if name and isinstance(name, str)]:
            self._finder = CallFinder(template.tool_prefix, template.tool_markup, names)

    def feed(self, text: str) -> Parsed:
        thinking, content = self._splitter.feed(text) if self._splitter else ("", text)
        content, calls = self._finder.feed(content) if self._finder else (content, [])
        return Parsed(thinking, content, tuple(calls))

    def finish(self) -> Parsed:
        """What was held back because it might have become a tag or a call."""
        thinking, content = self._splitter.finish() if self._splitter else ("", "")
        if not self._finder:
            return Parsed(thinking, content)
        content, calls = self._finder.feed(content)
        return Parsed(thinking, content + self._finder.finish(), tuple(calls))
