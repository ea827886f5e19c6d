"""llama-server's own routes, relayed."""

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.engine.protocol import Json
from stoker.inference.completion import generate_completion
from stoker.inference.limits import require_sizes
from stoker.inference.request import Truncation
from stoker.server.bodies import read_json
from stoker.server.fields import SAMPLING, Fields
from stoker.server.replies import ChunkWriter, respond
from stoker.server.services import find_model, json_response, open_call, read_call, read_object

_GENERATION_TYPES = {**SAMPLING, "stop": list[str] | str, "response_fields": list[str]}
COMPLETION = Fields(_GENERATION_TYPES, required=("prompt",))
INFILL = Fields(
    {**_GENERATION_TYPES, "prompt": str, "input_extra": list[dict[str, str]]},
    required=("input_prefix", "input_suffix"),
)
TOKENIZE = Fields(
    {"content": str | list[str | int], "add_special": bool, "parse_special": bool},
    required=("content",),
)
DETOKENIZE = Fields({"tokens": list[int]}, required=("tokens",))
_EVALUATED = "tokens_evaluated"


def generation(path: str, fields: Fields) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        call, body = await read_call(request)
        body = fields.accept(call, body)
        truncation = Truncation(body.pop("truncate", None))
        writer = _NativeWriter(call.model.name, body.get("response_fields"))
        if writer.hides_evaluated:
            body["response_fields"] = [*body["response_fields"], _EVALUATED]
        chunks = generate_completion(call, path, body, truncation)
        return await respond(request, chunks, writer, body.get("stream", False))

    return handle


def vocabulary(path: str, fields: Fields) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        body = await read_object(request)
        call = open_call(request, find_model(request, body.get("model")))
        require_sizes(body)
        body = fields.accept(call, body)
        async with call.lease(slots=0) as lease:
            return json_response(await lease.call(path, body))

    return handle


async def set_adapter_scales(request: web.Request) -> web.Response:
    scales = await read_json(request)
    async with open_call(request, find_model(request)).lease(slots=0) as lease:
        return json_response(await lease.set_scales(scales))


class _NativeWriter(ChunkWriter):
    """`hide_stale_cache` needs the prompt's length, even where `response_fields` leaves it out."""

    def __init__(self, model: str, fields: list[str] | None) -> None:
        super().__init__(model)
        self.hides_evaluated = _EVALUATED not in (fields or [_EVALUATED])

    def edit(self, reply: Json) -> Json:
        reply = super().edit(reply)
        if self.hides_evaluated and reply.get("stop") is not False:
            reply.pop(_EVALUATED, None)
        return reply
