"""Renders a Modelfile's TEMPLATE as Ollama does.

Ollama also infers a model's thinking tags and tool-call prefix from the template's tree. Models
were published to suit those heuristics, so they are followed here.
"""

import datetime
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stoker.templates.data import Json, message_values, tool_values, typescript_type
from stoker.templates.go import syntax
from stoker.templates.go.functions import BUILT_IN, Functions, to_json
from stoker.templates.go.limits import TemplateError
from stoker.templates.go.program import SHORT_CIRCUITS, CompiledTree, RenderState
from stoker.templates.go.syntax import Body, Branch, Field, Pipeline, Text, Tree, parse
from stoker.templates.go.values import Map, Slice, valid_utf8

__all__ = ["BARE_TEMPLATE", "Template", "TemplateError"]

BARE_TEMPLATE = "{{ .Prompt }}"
"""Ollama's template for a model that has none of any kind."""
_ANY_DAY = datetime.date(2000, 1, 2)


class Template:
    """A Go chat template. Creating or rendering a faulty one raises `TemplateError`."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._compiled = compiled = _compiled(source)
        self.thinking_tags = compiled.thinking_tags
        self.has_turns = compiled.has_turns
        """It is False for a base model's, whose reply continues the prompt."""
        self.tool_prefix = _tool_prefix(compiled.calls_block)
        shown = {
            "tools": "tools" in compiled.names,
            "insert": "suffix" in compiled.names,
            "thinking": self.thinking_tags,
        }
        self.capabilities = frozenset(name for name, found in shown.items() if found)

    @property
    def tool_markup(self) -> list[str]:
        """The fixed text that it writes around and between tool calls."""
        block = syntax.walk(self._compiled.calls_block)
        return [node.text for node in block if isinstance(node, Text)]

    @property
    def keeps_system(self) -> bool:
        """Whether a system message reaches the prompt. It is True if rendering fails."""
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
        """Returns the prompt. Messages and tools are Ollama's JSON; `suffix` asks for infill."""
        whole, last_turn = self._compiled.whole, self._compiled.last_turn
        try:
            values, system = message_values(messages)
            chat = {"System": system, "Messages": values, "Tools": tool_values(tools)}
            run = RenderState(_functions(today), len(str((messages, tools, prompt, suffix))))
        except RecursionError:
            raise TemplateError(1, "a tool or a call is nested too deeply; flatten it") from None
        level = think if isinstance(think, str) else "medium" if think else ""
        common = {"Think": bool(think), "ThinkLevel": level, "IsThinkSet": think is not None}
        if prompt and suffix:
            infill = {"Prompt": valid_utf8(prompt), "Suffix": valid_utf8(suffix), "Response": ""}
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


class _Compiled:
    """All that depends only on the source, which is cached between requests."""

    def __init__(self, source: str) -> None:
        signatures = _functions(_ANY_DAY)
        tree = parse(source, {*signatures, *SHORT_CIRCUITS})
        self.names = _mentioned_names(tree)
        self.has_turns = "messages" in self.names or not _ends_with_prompt(tree.body)
        if not self.names & {"messages", "response"}:
            response = Pipeline(((Field(("Response",)),),))
            tree = replace(tree, body=(*tree.body, syntax.Action(source.count("\n") + 1, response)))
        self.thinking_tags = _thinking_tags(tree.body)
        self.calls_block = _calls_block(tree.body)
        self.whole = CompiledTree(tree, signatures)
        self.last_turn = None
        if "messages" not in self.names:
            body, _ = _through_response(tree.body)
            self.last_turn = CompiledTree(replace(tree, body=body), signatures)


_compiled = functools.lru_cache(maxsize=32)(_Compiled)


def _functions(today: datetime.date) -> Functions:
    return {
        **BUILT_IN,
        "json": to_json,
        "toTypeScriptType": typescript_type,
        "currentDate": lambda *_layout: today.isoformat(),
        "yesterdayDate": lambda *_layout: (today - datetime.timedelta(days=1)).isoformat(),
    }


def _turns(messages: Slice) -> Iterator[dict[str, str]]:
    """Yields the exchanges, for a template without `.Messages`, which runs once for each."""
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


def _mentioned_names(tree: Tree) -> set[str]:
    """Returns the name of every field that the template reads, in lower case."""
    return {
        name.lower()
        for body in (tree.body, *tree.definitions.values())
        for node in syntax.walk(body)
        for operand in _operands(node)
        if isinstance(operand, Field | syntax.VariableRef)
        for name in operand.names
    }


def _operands(node: syntax.Node) -> Iterator[syntax.Operand]:
    if not isinstance(node, Text | syntax.Jump):
        yield from syntax.operands(node.pipeline)


def _reads(node: syntax.Node, name: str) -> bool:
    return any(isinstance(found, Field) and found.names[:1] == (name,) for found in _operands(node))


def _ends_with_prompt(body: Body) -> bool:
    """Returns whether `.Prompt` is the last thing written, when there is no suffix."""
    match [node for node in body if not isinstance(node, Text) or node.text.strip()]:
        case [*_, Branch(keyword="if") as choice] if _reads(choice, "Suffix"):
            return _ends_with_prompt(choice.otherwise)
        case [*_, syntax.Action() as last]:
            return _reads(last, "Prompt")
    return False


def _thinking_tags(body: Body) -> tuple[str, str] | None:
    """Returns the text at each end of a block that reads `.Thinking` of a message."""
    opening = closing = ""
    for block in _thinking_blocks(body, over_messages=False):
        if isinstance(block[0], Text):
            opening = block[0].text.strip()
        if isinstance(block[-1], Text):
            closing = block[-1].text.strip()
    return (opening, closing) if opening and closing else None


def _thinking_blocks(body: Body, over_messages: bool) -> Iterator[Body]:
    for node in body:
        is_range = isinstance(node, Branch) and node.keyword == "range"
        inside = _reads(node, "Messages") if is_range else over_messages
        if inside and _reads(node, "Thinking"):
            yield body
        if isinstance(node, Branch):
            yield from _thinking_blocks(node.body, inside)
            yield from _thinking_blocks(node.otherwise, inside)


def _calls_block(body: Body) -> Body:
    """Returns the nodes that write tool calls: the body of the first `if .ToolCalls`."""
    for node in syntax.walk(body):
        if isinstance(node, Branch) and node.keyword == "if":
            tested = (operand for command in node.pipeline.commands for operand in command)
            if any(isinstance(found, Field) and "ToolCalls" in found.names for found in tested):
                return node.body
    return ()


def _tool_prefix(block: Body) -> str:
    return _first_text(block).replace("\r\n", "\n").partition("{")[0].strip() or "{"


def _first_text(body: Body) -> str:
    for node in body:
        if isinstance(node, Text) and node.text.strip():
            return node.text
        if isinstance(node, Branch):
            return _first_text(node.body) or _first_text(node.otherwise)
        if isinstance(node, syntax.Action):
            break
    return ""


def _through_response(body: Body) -> tuple[Body, bool]:
    """Returns the body up to the first `.Response` in an action, and whether there is one."""
    for index, node in enumerate(body):
        if isinstance(node, Branch):
            kept, found = _through_response(node.body)
            otherwise, found = ((), True) if found else _through_response(node.otherwise)
            if found:
                return (*body[:index], replace(node, body=kept, otherwise=otherwise)), True
        elif isinstance(node, syntax.Action):
            pipeline, found = _pipeline_through_response(node.pipeline)
            if found:
                cut = (replace(node, pipeline=pipeline),) if pipeline else ()
                return body[:index] + cut, True
    return body, False


def _pipeline_through_response(pipeline: Pipeline) -> tuple[Pipeline | None, bool]:
    """Does the same for a pipeline, which is None if that leaves a command empty."""
    *before, last = pipeline.commands
    if any(map(_is_response, syntax.operands(Pipeline(tuple(before))))):
        return None, True
    for index, operand in enumerate(last):
        end: syntax.Operand | None = operand
        if isinstance(operand, Pipeline):
            end, found = _pipeline_through_response(operand)
        else:
            found = _is_response(operand)
        if found:
            command = last[:index] + ((end,) if end else ())
            return replace(pipeline, commands=(*before, command)) if command else None, True
    return pipeline, False


def _is_response(operand: syntax.Operand) -> bool:
    return isinstance(operand, Field) and "Response" in operand.names
