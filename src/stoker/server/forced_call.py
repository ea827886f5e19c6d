"""A tool call that the caller insists on.

The engine's `required` only forbids ending without a call, so a model may write prose until its
tokens run out. Here the whole reply is constrained to `{"name": ..., "arguments": ...}` by a JSON
schema, and that text is turned back into a call as it arrives.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from stoker.errors import StokerError
from stoker.scheduler.instance import Json
from stoker.server.replies import Writer

_OPENING = re.compile(r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"arguments"\s*:\s*(?=\S)')
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def call_schema(functions: list[Json]) -> Json:
    definitions = {
        f"tool{number}": _rebase(_parameters(function), f"tool{number}")
        for number, function in enumerate(functions)
    }
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": f["name"]}, "arguments": {"$ref": f"#/$defs/{key}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for key, f in zip(definitions, functions, strict=True)
    ]
    return {"anyOf": calls, "$defs": definitions}


def _parameters(function: Json) -> Json:
    """Arguments are an object, whatever the tool says."""
    given = function.get("parameters")
    return given | {"type": "object"} if given and isinstance(given, dict) else _NO_PARAMETERS


def _rebase(schema: object, key: str) -> object:
    """References within a tool's parameters, once those have moved under `$defs`."""
    if isinstance(schema, list):
        return [_rebase(item, key) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rebased = {name: _rebase(value, key) for name, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        rebased["$ref"] = f"#/$defs/{key}{target[1:]}"
    return rebased


class _Call:
    def __init__(self) -> None:
        self.is_open = False
        self._pending = ""

    def read(self, text: str, finish_reason: str | None) -> Json | None:
        """The delta of the call that this much more text completes."""
        self._pending += text
        delta: Json = {"function": {}}
        if not self.is_open:
            if not (opening := _OPENING.match(self._pending)):
                return None
            self.is_open, self._pending = True, self._pending[opening.end() :]
            delta |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            delta["function"]["name"] = msgspec.json.decode(opening[1])
        # A brace at the end may be the one that closes the wrapper, so it waits for more text.
        is_cut = finish_reason == "length"
        arguments = self._pending if is_cut else self._pending.rstrip().removesuffix("}").rstrip()
        self._pending = self._pending[len(arguments) :]
        delta["function"]["arguments"] = arguments
        return delta if arguments or "id" in delta else None


class ForcedCallWriter(Writer):
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._calls = defaultdict[int, _Call](_Call)
        self.content_type, self.ping = writer.content_type, writer.ping
        self.terminator = writer.terminator

    def whole(self, reply: Json) -> Json:
        return self._writer.whole(self._convert(reply))

    def events(self, chunk: Json) -> Iterable[Json]:
        return self._writer.events(self._convert(chunk))

    def last_events(self) -> Iterable[Json]:
        return self._writer.last_events()

    def failure(self, error: StokerError) -> Iterable[Json]:
        return self._writer.failure(error)

    def frame(self, event: Json) -> bytes:
        return self._writer.frame(event)

    def _convert(self, chunk: Json) -> Json:
        for choice in chunk.get("choices", []):
            call = self._calls[choice.get("index", 0)]
            message = choice["message"] if "message" in choice else choice["delta"]
            if delta := call.read(message.get("content") or "", choice.get("finish_reason")):
                message["tool_calls"] = [delta if "message" in choice else {"index": 0, **delta}]
            if "content" in message:
                message["content"] = None
            if call.is_open and choice.get("finish_reason") == "stop":
                choice["finish_reason"] = "tool_calls"
        return chunk
