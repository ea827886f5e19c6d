from aiohttp import web

from stoker.api import chat
from stoker.api.chat_body import apply_reasoning_effort
from stoker.api.fields import (
    ACCOUNT_HINTS,
    NOT_OFFERED,
    NOT_STORED,
    SAMPLING,
    Count,
    Fields,
    TokenLimit,
    Unsupported,
)
from stoker.api.replies import Writer
from stoker.api.services import Call, json_response
from stoker.runtime.instance import Json

_TEXT_ONLY = "Chat replies are text; /v1/audio/speech makes speech."
_FIELDS = Fields(
    required=("messages",),
    types={
        **SAMPLING,
        "messages": list[Json],
        "max_completion_tokens": TokenLimit,
        "logprobs": bool,
        "top_logprobs": Count,
        "parallel_tool_calls": bool,
        "response_format": chat.ResponseFormat,
        "reasoning_effort": str,
        "chat_template_kwargs": dict,
    },
    unsupported={
        "functions": Unsupported("Send them as `tools`.", ([],)),
        "function_call": Unsupported("Use `tool_choice`.", ("none", "auto")),
        "audio": Unsupported(_TEXT_ONLY),
        "modalities": Unsupported(_TEXT_ONLY, (["text"],)),
        "verbosity": Unsupported("Ask for it in the system message.", ("medium",)),
        "store": NOT_STORED,
        "moderation": NOT_OFFERED,
        "web_search_options": Unsupported(NOT_OFFERED.advice),
    },
    hints=(*ACCOUNT_HINTS, "prediction"),
)


class _ChatWriter(Writer):
    terminator = b"data: [DONE]\n\n"

    def __init__(self, call: Call) -> None:
        super().__init__(call.model.name)
        self._wants_alternatives = call.body.get("top_logprobs") != 0

    def whole(self, reply: Json) -> Json:
        if not self._wants_alternatives:
            for choice in reply.get("choices", []):
                for token in (choice.get("logprobs") or {}).get("content") or []:
                    token["top_logprobs"] = []
        return super().whole(reply)


def _read(call: Call) -> chat.Chat:
    body = _FIELDS.accept(call)
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if body.get("top_logprobs") == 0:
        # Asked for no alternatives, the engine leaves out the chosen token's probability too.
        body["top_logprobs"] = 1 if body.get("logprobs") else None
    thinking = apply_reasoning_effort(body, body.get("reasoning_effort"), "reasoning_effort")
    return chat.Chat(body, thinking_field=thinking)


async def complete(request: web.Request) -> web.StreamResponse:
    call = await Call.read(request)
    return await chat.answer(call, _read(call), _ChatWriter(call))


async def count_tokens(request: web.Request) -> web.Response:
    call = await Call.read(request)
    count = await chat.count_tokens(call, _read(call))
    return json_response({"input_tokens": count, "object": "response.input_tokens"})


async def apply_template(request: web.Request) -> web.Response:
    call = await Call.read(request)
    return json_response(await chat.render_prompt(call, _read(call)))
