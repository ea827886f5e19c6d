import msgspec
from aiohttp import web

from stoker.scheduler.instance import Json
from stoker.server import chat
from stoker.server.chat_body import ResponseFormat, apply_reasoning_effort
from stoker.server.fields import (
    ACCOUNT_HINTS,
    NOT_OFFERED,
    SAMPLING,
    Count,
    Fields,
    TokenLimit,
    Unsupported,
    typed,
)
from stoker.server.openai.tools import CallShapes, translate_tools
from stoker.server.prompting.terms import read_call
from stoker.server.replies import Writer
from stoker.server.services import Call, json_response

_TEXT_ONLY = "Chat replies are text; /v1/audio/speech makes speech."
FIELDS = Fields(
    required=("messages",),
    types={
        **SAMPLING,
        "messages": list[Json],
        "max_completion_tokens": TokenLimit,
        "logprobs": bool,
        "top_logprobs": Count,
        "parallel_tool_calls": bool,
        "tools": list[Json],
        "functions": list[Json],
        "response_format": ResponseFormat,
        "reasoning_effort": str,
        "think": bool | str,
        "chat_template_kwargs": dict,
        "_debug_render_only": bool,
    },
    unsupported={
        "audio": Unsupported(_TEXT_ONLY),
        "modalities": Unsupported(_TEXT_ONLY, (["text"],)),
        "moderation": NOT_OFFERED,
    },
    hints=(*ACCOUNT_HINTS, "prediction", "verbosity", "web_search_options"),
)


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class _ChatWriter(Writer):
    terminator = b"data: [DONE]\n\n"

    def __init__(self, call: Call) -> None:
        super().__init__(call.model.name)
        self._wants_alternatives = call.body.get("top_logprobs") != 0
        self._shapes = CallShapes(call.body)

    def whole(self, reply: Json) -> Json:
        for choice in reply.get("choices", []):
            said = choice.get("delta") or choice.get("message") or {}
            if thought := said.get("reasoning_content"):
                said["reasoning"] = thought  # Ollama's name for it.
            self._shapes.restore(choice)
            if not self._wants_alternatives:
                for token in (choice.get("logprobs") or {}).get("content") or []:
                    token["top_logprobs"] = []
        return super().whole(reply)


def _read(call: Call) -> chat.Chat:
    body = FIELDS.accept(call)
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if body.get("top_logprobs") == 0:
        # Asked for no alternatives, the engine leaves out the chosen token's probability too.
        body["top_logprobs"] = 1 if body.get("logprobs") else None
    body["messages"] = [_in_engines_words(message) for message in body["messages"]]
    translate_tools(call, body)
    if (think := body.pop("think", None)) is not None:
        return chat.Chat(body, thinking_field="think" if think else None, think=think)
    effort, field = body.get("reasoning_effort"), "reasoning_effort"
    if nested := typed(body.pop("reasoning", {}), _Reasoning, "reasoning").effort:
        effort, field = nested, "reasoning.effort"
    return chat.Chat(body, thinking_field=apply_reasoning_effort(body, effort, field))


def _in_engines_words(message: Json) -> Json:
    """Ollama also takes `reasoning`, and an image's URL without an object around it."""
    if isinstance(thought := message.get("reasoning"), str):
        message = {"reasoning_content": thought} | message
    if isinstance(content := message.get("content"), list):
        message = message | {"content": list(map(_with_image_object, content))}
    return message


def _with_image_object(part: object) -> object:
    if isinstance(part, dict) and isinstance(url := part.get("image_url"), str):
        return part | {"image_url": {"url": url}}
    return part


async def complete(request: web.Request) -> web.StreamResponse:
    call = await read_call(request)
    asked = _read(call)
    if not asked.body.pop("_debug_render_only", False):
        return await chat.answer(call, asked, _ChatWriter(call))
    info = {"rendered_template": (await chat.render_prompt(call, asked))["prompt"]}
    reply = {"object": "chat.completion", "model": call.model.name, "choices": []}
    return json_response(reply | {"_debug_info": info})


async def count_tokens(request: web.Request) -> web.Response:
    call = await read_call(request)
    count = await chat.count_tokens(call, _read(call))
    return json_response({"input_tokens": count, "object": "response.input_tokens"})


async def apply_template(request: web.Request) -> web.Response:
    call = await read_call(request)
    return json_response(await chat.render_prompt(call, _read(call)))
