from collections import Counter

from aiohttp import web

from stoker.api.chat import require_generation
from stoker.api.fields import SAMPLING, Count, Fields, Unsupported
from stoker.api.replies import Writer, respond
from stoker.api.services import Call
from stoker.runtime.instance import Json
from stoker.runtime.request_shape import slots_needed

_FIELDS = Fields(
    required=("prompt",),
    types={**SAMPLING, "logprobs": Count | bool},
    unsupported={
        "suffix": Unsupported("Use /infill with `input_prefix` and `input_suffix`.", ("",)),
        "echo": Unsupported("Put the prompt before the reply yourself.", (False,)),
        "best_of": Unsupported("Ask for `n` replies and choose among them.", (1,)),
    },
    hints=("user",),
)


class _CompletionWriter(Writer):
    """The engine gives logprobs in the chat's shape; OpenAI's own for this route is added."""

    terminator = b"data: [DONE]\n\n"

    def __init__(self, call: Call) -> None:
        super().__init__(call.model.name)
        self._alternatives = call.body.get("logprobs")
        prompt = call.body["prompt"]
        self._prompt_length = len(prompt) if isinstance(prompt, str) else 0
        self._written = Counter[int]()

    def whole(self, reply: Json) -> Json:
        for choice in reply.get("choices", []):
            if tokens := (choice.get("logprobs") or {}).get("content"):
                choice["logprobs"] |= self._columns(tokens, choice.get("index", 0))
        return super().whole(reply)

    def _columns(self, tokens: list[Json], index: int) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._prompt_length + self._written[index])
            self._written[index] += len(token["token"])
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token.get("logprob") for token in tokens],
            "top_logprobs": [
                {
                    t["token"]: t["logprob"]
                    for t in token.get("top_logprobs", [])[: self._alternatives]
                }
                for token in tokens
            ],
            "text_offset": offsets,
        }


async def complete(request: web.Request) -> web.StreamResponse:
    call = await Call.read(request)
    body = _FIELDS.accept(call)
    if (alternatives := body.pop("logprobs", False)) is not False:
        body.setdefault("n_probs", max(int(alternatives), 1))
    async with call.lease(slots=slots_needed(body)) as instance:
        require_generation(call, instance)
        return await respond(call, instance, "/v1/completions", body, _CompletionWriter(call))
