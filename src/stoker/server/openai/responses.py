"""OpenAI's Responses API: its routes, and the writer of its replies.

`responses_store` adds a request's earlier turns, and `responses_request` parses it.

It is translated here rather than relayed: the engine's own translation skips tools that it does
not know, and depending on its age drops `text.format`, logprobs and `timings`, and calls a reply
that was cut short completed.
"""

import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from aiohttp import web

from stoker.engine.protocol import Json
from stoker.errors import StokerError
from stoker.inference.call import Call
from stoker.inference.chat import count_tokens, generate_chat
from stoker.inference.errors import refuse
from stoker.inference.events import Event
from stoker.inference.request import ChatRequest
from stoker.server.openai.responses_request import Toolbox, parse
from stoker.server.openai.responses_store import STORE
from stoker.server.replies import Block, Piece, Transcript, Writer, named_frame, respond
from stoker.server.services import CALLER, json_response, read_call

# A response repeats these fields of its request; here with the values that apply when absent.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
# By type of item: the prefix of its id.
_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}


async def create(request: web.Request) -> web.StreamResponse:
    call, body, keep = await _read(request)
    chat, tools = parse(call, body)
    if not (call.caller.allows_saving and call.settings.cache_expiry):
        if body.get("store"):
            call.ignore("store")
        body = body | {"store": False}
    writer = ResponseWriter(call.model.name, body, chat, tools, keep)
    return await respond(request, generate_chat(call, chat), writer, chat.streams)


async def count_input(request: web.Request) -> web.Response:
    call, body, _ = await _read(request)
    count = await count_tokens(call, parse(call, body)[0])
    return json_response({"input_tokens": count, "object": "response.input_tokens"})


async def retrieve(request: web.Request) -> web.Response:
    if request.query.get("stream") == "true":
        raise refuse("stream", "is not supported here. Leave it out to get the whole response.")
    response = await request.app[STORE].retrieve(request[CALLER], request.match_info["id"])
    return json_response(response)


async def delete(request: web.Request) -> web.Response:
    response_id = request.match_info["id"]
    await request.app[STORE].delete(request[CALLER], response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def _read(request: web.Request) -> tuple[Call, Json, Callable[[Json], None]]:
    """Returns the call, the body with its whole conversation, and what keeps the response."""
    call, body = await read_call(request)
    if (store := request.app.get(STORE)) is None:
        return call, body, lambda response: None
    turn = await store.expand(call.caller, body)
    return call, turn.body, partial(store.keep, turn, model=call.model)


class ResponseWriter(Writer[Event]):
    def __init__(
        self,
        model: str,
        request: Json,
        chat: ChatRequest,
        tools: Toolbox,
        on_finish: Callable[[Json], None],
    ) -> None:
        """`on_finish` gets the whole response before the client does."""
        self.model = model
        self._on_finish = on_finish
        self._tools = tools
        self._token = secrets.token_hex(12)
        self._created_at = int(time.time())
        self._echo = {name: request.get(name, default) for name, default in _ECHOED.items()}
        self._alternatives = request.get("top_logprobs", 0)
        self._shows_timings = bool(chat.extra.get("timings_per_token"))
        self._transcript = Transcript()
        self._sequence = itertools.count()
        self._has_started = False

    def whole(self, items: list[Event]) -> Json:
        self._transcript.read_all(items)
        return self._finished()

    def write(self, item: Event) -> list[Json]:
        events: list[Json] = []
        progress = item.extra.get("prompt_progress")
        if not self._has_started:
            events.append({"type": "response.created", "response": self._response("in_progress")})
        if progress or not self._has_started:
            event = {"type": "response.in_progress", "response": self._response("in_progress")}
            events.append(event | {"prompt_progress": progress} if progress else event)
        self._has_started = True
        events += self._translate(self._transcript.read(item))
        if events and item.timings and self._shows_timings:
            events[-1]["timings"] = item.timings
        return events

    def finish(self) -> Iterator[Json]:
        yield from self._translate(self._transcript.close())
        response = self._finished()
        event = {"type": f"response.{response['status']}", "response": response}
        yield {**event, "timings": response["timings"]}

    def fail(self, error: StokerError) -> Iterator[Json]:
        details = {"code": "server_error", "message": str(error)}
        # The `error` key is what makes OpenAI's clients raise.
        yield {"type": "error", **details, "param": None, "error": details}
        yield {
            "type": "response.failed",
            "response": {**self._response("failed"), "error": details},
        }

    def frame(self, message: Json) -> bytes:
        return named_frame({**message, "sequence_number": next(self._sequence)})

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": self._created_at,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            **self._echo,
        }

    def _finished(self) -> Json:
        transcript = self._transcript
        is_cut = transcript.finish_reason == "length"
        response = {
            **self._response("incomplete" if is_cut else "completed"),
            "completed_at": int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in transcript.blocks],
            "usage": {
                "input_tokens": transcript.prompt_tokens,
                "input_tokens_details": {"cached_tokens": transcript.cached_tokens},
                "output_tokens": transcript.output_tokens,
                # The engine does not count thinking apart, but clients require the field.
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": transcript.prompt_tokens + transcript.output_tokens,
            },
            "timings": transcript.timings,
        }
        self._on_finish(response)
        return response

    def _translate(self, pieces: Iterable[Piece]) -> Iterator[Json]:
        for piece in pieces:
            block = piece.block
            place = {"item_id": self._item_id(block), "output_index": block.index}
            if block.kind == "call":
                events = self._call_events(piece)
            else:
                events, place["content_index"] = self._text_events(piece), 0
            yield from ({**event, **place} for event in events)

    def _text_events(self, piece: Piece) -> Iterator[Json]:
        block = piece.block
        stem = "response.output_text" if block.kind == "text" else "response.reasoning_text"
        if piece.step == "open":
            item = {**self._item(block), "status": "in_progress", "content": []}
            yield {"type": "response.output_item.added", "item": item}
            yield {"type": "response.content_part.added", "part": self._part(block)}
        elif piece.step == "delta":
            logprobs = {"logprobs": self._trim(piece.logprobs)} if block.kind == "text" else {}
            yield {"type": f"{stem}.delta", "delta": piece.text, **logprobs}
        else:
            yield {**self._part(block), "type": f"{stem}.done"}
            yield {"type": "response.content_part.done", "part": self._part(block)}
            yield {"type": "response.output_item.done", "item": self._item(block)}

    def _call_events(self, piece: Piece) -> Iterator[Json]:
        block = piece.block
        kind = self._tools.call_type(block.name)
        if piece.step == "open":
            item = {**self._item(block), "status": "in_progress"}
            yield {"type": "response.output_item.added", "item": item}
        elif piece.step == "delta":
            if kind == "function_call":
                yield {"type": "response.function_call_arguments.delta", "delta": piece.text}
        else:
            item = self._item(block)
            if kind == "function_call":
                whole = {"name": item["name"], "arguments": item["arguments"]}
                yield {"type": "response.function_call_arguments.done", **whole}
            elif kind == "custom_tool_call":
                yield {"type": "response.custom_tool_call_input.delta", "delta": item["input"]}
                yield {"type": "response.custom_tool_call_input.done", "input": item["input"]}
            yield {"type": "response.output_item.done", "item": item}

    def _item_id(self, block: Block) -> str:
        said = "message" if block.kind == "text" else "reasoning"
        kind = self._tools.call_type(block.name) if block.kind == "call" else said
        return f"{_PREFIXES[kind]}_{self._token}{block.index}"

    def _item(self, block: Block) -> Json:
        transcript = self._transcript
        is_cut = transcript.finish_reason == "length" and block is transcript.blocks[-1]
        item = {"id": self._item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "thinking":
            return {**item, "type": "reasoning", "summary": [], "content": [self._part(block)]}
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": [self._part(block)]}
        return {**item, "call_id": block.call_id, **self._tools.call_item(block.name, block.text)}

    def _part(self, block: Block) -> Json:
        if block.kind == "thinking":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._trim(block.logprobs)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _trim(self, logprobs: Iterable[Json]) -> list[Json]:
        count = self._alternatives
        return [{**t, "top_logprobs": t.get("top_logprobs", [])[:count]} for t in logprobs]
