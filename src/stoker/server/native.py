"""llama-server's own routes, relayed."""

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.scheduler.instance import Json
from stoker.server.fields import SAMPLING, Fields
from stoker.server.prompting.plain import answer_plainly
from stoker.server.prompting.sizes import require_sizes
from stoker.server.prompting.terms import read_call
from stoker.server.replies import Writer
from stoker.server.services import Call, json_response, read_json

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


class _NativeWriter(Writer):
    """`Writer` needs the prompt's length, even where `response_fields` leaves it out."""

    def __init__(self, model: str, fields: list[str] | None) -> None:
        super().__init__(model)
        self.hides_evaluated = _EVALUATED not in (fields or [_EVALUATED])

    def whole(self, reply: Json) -> Json:
        reply = super().whole(reply)
        if self.hides_evaluated and reply.get("stop") is not False:
            reply.pop(_EVALUATED, None)
        return reply


def generation(path: str, fields: Fields) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        call = await read_call(request)
        body = fields.accept(call)
        writer = _NativeWriter(call.model.name, body.get("response_fields"))
        if writer.hides_evaluated:
            body["response_fields"] = [*body["response_fields"], _EVALUATED]
        return await answer_plainly(call, path, body, writer)

    return handle


def vocabulary(path: str, fields: Fields) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        call = await Call.read(request)
        require_sizes(call.body)
        body = fields.accept(call)
        async with call.lease(slots=0) as instance:
            return json_response(await instance.call(path, body))

    return handle


async def set_adapter_scales(request: web.Request) -> web.Response:
    scales = await read_json(request)
    async with Call.of(request, {}).lease(slots=0) as instance:
        return json_response(await instance.call("/lora-adapters", scales))
