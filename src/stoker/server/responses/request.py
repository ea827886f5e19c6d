from typing import Literal

import msgspec

from stoker.scheduler.instance import Json
from stoker.server.chat import Chat, with_extra_params
from stoker.server.chat_body import apply_reasoning_effort, schema_format
from stoker.server.fields import (
    ACCOUNT_HINTS,
    NOT_OFFERED,
    SAMPLING,
    Count,
    Fields,
    Positive,
    Unsupported,
    report_ignored,
    typed,
)
from stoker.server.responses.items import to_messages
from stoker.server.responses.tools import Toolbox
from stoker.server.services import Call

_STATELESS = Unsupported("No state is kept; send the whole conversation in `input`.", ("",))
FIELDS = Fields(
    required=("input",),
    types={
        **SAMPLING,
        "input": str | list[Json],
        "instructions": str,
        "truncation": Literal["auto", "disabled"],
        "max_output_tokens": Positive,
        "parallel_tool_calls": bool,
        "include": list[str],
        "top_logprobs": Count,
        "tools": list[Json],
        "chat_template_kwargs": dict,
    },
    unsupported={
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
        "background": Unsupported("Use `stream` for a long reply.", (False,)),
        "prompt": Unsupported("There are no stored prompts; use `instructions`."),
        "moderation": NOT_OFFERED,
        "image": NOT_OFFERED,
    },
    # max_tool_calls limits built-in tools, of which there are none.
    hints=(
        *ACCOUNT_HINTS,
        "max_tool_calls",
        "storage_routing",
        "background_options",
        "context_management",
        "access_programs",
        "client_metadata",
    ),
)
LOGPROBS = "message.output_text.logprobs"


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json = {}


class _Text(msgspec.Struct):
    format: _Format | None = None
    verbosity: str | None = None


class _Reasoning(msgspec.Struct):
    effort: str | None = None
    summary: str | None = None


def to_chat(call: Call, tools: Toolbox) -> Chat:
    """Fills `tools` with those of the request, wherever it names them."""
    body = FIELDS.accept(call)
    tools.add(body.get("tools", []), "tools")
    body["messages"] = to_messages(body.pop("instructions", ""), body.pop("input"), tools)
    if "max_output_tokens" in body:
        body["max_tokens"] = body.pop("max_output_tokens")
    included = set(body.pop("include", []))
    if included - {LOGPROBS}:  # The rest concerns built-in tools and encrypted reasoning.
        report_ignored(call, "include")
    if LOGPROBS in included or body.get("top_logprobs"):
        body |= {"logprobs": True, "top_logprobs": body.get("top_logprobs") or 1}
    else:
        body.pop("top_logprobs", None)
    if body.get("stream"):
        body["stream_options"] = {"include_usage": True}
    body |= {"tools": tools.functions, "tool_choice": tools.choice(body.get("tool_choice", "auto"))}
    _translate_text(call, body)
    reasoning = typed(body.pop("reasoning", {}), _Reasoning, "reasoning")
    if reasoning.summary:
        report_ignored(call, "reasoning.summary")
    thinking_field = apply_reasoning_effort(body, reasoning.effort, "reasoning.effort")
    cuts = body.pop("truncation") == "auto" if "truncation" in body else None
    return Chat(with_extra_params(body), "input", thinking_field, cuts=cuts)


def _translate_text(call: Call, body: Json) -> None:
    text = typed(body.pop("text", {}), _Text, "text")
    if text.verbosity not in (None, "medium"):
        report_ignored(call, "text.verbosity")
    if text.format and text.format.type != "text":
        body["response_format"] = schema_format(text.format.schema or {"type": "object"})
