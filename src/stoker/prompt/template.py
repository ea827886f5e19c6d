"""A Modelfile's TEMPLATE, rendered as Ollama renders it."""

import datetime
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stoker.prompt import template_traits as traits
from stoker.prompt.gotemplate import nodes
from stoker.prompt.gotemplate.errors import TemplateError
from stoker.prompt.gotemplate.escaping import to_json
from stoker.prompt.gotemplate.expressions import SHORT_CIRCUITS
from stoker.prompt.gotemplate.functions import BUILT_IN, Functions
from stoker.prompt.gotemplate.parser import parse
from stoker.prompt.gotemplate.program import Program
from stoker.prompt.gotemplate.run import Run
from stoker.prompt.gotemplate.strings import valid
from stoker.prompt.gotemplate.values import Map, Slice
from stoker.prompt.template_data import Json, message_values, tool_values, typescript_type

__all__ = ["BARE_TEMPLATE", "Template", "TemplateError"]

BARE_TEMPLATE = "{{ .Prompt }}"
"""Ollama's for a model that has none of any kind."""
_ANY_DAY = datetime.date(2000, 1, 2)


def _functions(today: datetime.date) -> Functions:
    return {
        **BUILT_IN,
        "json": to_json,
        "toTypeScriptType": typescript_type,
        "currentDate": lambda *_layout: today.isoformat(),
        "yesterdayDate": lambda *_layout: (today - datetime.timedelta(days=1)).isoformat(),
    }


_SIGNATURES = _functions(_ANY_DAY)


class _Compiled:
    def __init__(self, source: str) -> None:
        tree = parse(source, {*_SIGNATURES, *SHORT_CIRCUITS})
        self.names = traits.mentioned_names(tree)
        self.has_turns = "messages" in self.names or not traits.ends_with_prompt(tree.body)
        if not self.names & {"messages", "response"}:
            response = nodes.Pipeline(((nodes.Field(("Response",)),),))
            tree = replace(tree, body=(*tree.body, nodes.Action(source.count("\n") + 1, response)))
        self.thinking_tags = traits.thinking_tags(tree.body)
        self.calls_block = traits.calls_block(tree.body)
        self.whole = Program(tree, _SIGNATURES)
        self.last_turn = None
        if "messages" not in self.names:
            body, _ = traits.through_response(tree.body)
            self.last_turn = Program(replace(tree, body=body), _SIGNATURES)


_compiled = functools.lru_cache(maxsize=32)(_Compiled)


class Template:
    """Raises `TemplateError` for a source that cannot be read, as `render` does if it fails."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._compiled = compiled = _compiled(source)
        self.thinking_tags = compiled.thinking_tags
        self.has_turns = compiled.has_turns
        """False for a base model's, whose reply continues the prompt."""
        self.tool_prefix = traits.tool_prefix(compiled.calls_block)
        shown = {
            "tools": "tools" in compiled.names,
            "insert": "suffix" in compiled.names,
            "thinking": self.thinking_tags,
        }
        self.capabilities = frozenset(name for name, found in shown.items() if found)

    @property
    def tool_markup(self) -> list[str]:
        """The fixed text that it writes around and between tool calls."""
        block = nodes.walk(self._compiled.calls_block)
        return [node.text for node in block if isinstance(node, nodes.Text)]

    @property
    def keeps_system(self) -> bool:
        """Whether a system message reaches the prompt. True where a trial cannot tell."""
        mark = "a7c1e9"
        trial = [{"role": "system", "content": mark}, {"role": "user", "content": "Hello"}]
        try:
            return mark in self.render(trial, today=_ANY_DAY)
        except TemplateError:
            return True

    def render(
        self,
        messages: Sequence[Json],
        *,
        tools: Sequence[Json] = (),
        think: bool | str | None = None,
        suffix: str = "",
        prompt: str = "",
        today: datetime.date,
    ) -> str:
        """Messages and tools are Ollama's JSON objects. `prompt` with `suffix` is infill."""
        whole, last_turn = self._compiled.whole, self._compiled.last_turn
        try:
            values, system = message_values(messages)
            chat = {"System": system, "Messages": values, "Tools": tool_values(tools)}
            run = Run(_functions(today), len(str((messages, tools, prompt, suffix))))
        except RecursionError:
            raise TemplateError(1, "a tool or a call is nested too deeply; flatten it") from None
        level = think if isinstance(think, str) else "medium" if think else ""
        common = {"Think": bool(think), "ThinkLevel": level, "IsThinkSet": think is not None}
        if prompt and suffix:
            infill = {"Prompt": valid(prompt), "Suffix": valid(suffix), "Response": ""}
            whole.execute(Map(common | infill), run)
            return run.output()
        if last_turn is None:
            whole.execute(Map({**common, **chat, "Response": ""}), run)
            return run.output()
        *turns, last = _turns(values)
        for turn in turns:
            whole.execute(Map(common | turn), run)
        last_turn.execute(Map(common | last), run)
        return run.output()


def _turns(messages: Slice) -> Iterator[dict[str, str]]:
    """For a template without `.Messages`, which runs once for each exchange."""
    fields = {"system": "System", "user": "Prompt", "assistant": "Response"}
    turn = dict.fromkeys(fields.values(), "")
    for message in messages:
        role = message.fields["Role"]
        answered, asked = turn["Response"], turn["Prompt"]
        if (role == "user" and answered) or (role == "system" and (asked or answered)):
            yield turn
            turn = dict.fromkeys(turn, "")
        if role in fields:
            turn[fields[role]] = message.fields["Content"]
    yield turn
