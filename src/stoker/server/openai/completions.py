from collections import Counter

from aiohttp import web

from stoker.inference.request_shape import choice_count, split_prompts
from stoker.scheduler.instance import Json
from stoker.server import chat
from stoker.server.errors import refuse
from stoker.server.fields import ACCOUNT_HINTS, SAMPLING, Count, Fields, typed
from stoker.server.prompting.plain import answer_plainly
from stoker.server.prompting.terms import read_call
from stoker.server.replies import Writer
from stoker.server.services import Call

FIELDS = Fields(
    required=("prompt",),
    types={**SAMPLING, "logprobs": Count | bool, "suffix": str, "echo": bool},
    hints=(*ACCOUNT_HINTS, "best_of"),
)


class _CompletionWriter(Writer):
    """The engine gives logprobs in the chat's shape; OpenAI's own for this route is added."""

    terminator = b"data: [DONE]\n\n"

    def __init__(self, call: Call, echoes: list[str]) -> None:
        super().__init__(call.model.name)
        self._echoes, self._choices = echoes, choice_count(call.body)
        self._begun = set[int]()
        self._alternatives = call.body.get("logprobs")
        prompt = call.body["prompt"]
        self._prompt_length = len(prompt) if isinstance(prompt, str) else 0
        self._written = Counter[int]()

    def whole(self, reply: Json) -> Json:
        reply["object"] = "text_completion"
        for choice in reply.get("choices", []):
            if "text" not in choice:  # A filled-in middle comes in a chat's shape.
                said = choice.pop("message", None) or choice.pop("delta")
                choice |= {"text": said.get("content") or "", "logprobs": choice.get("logprobs")}
            if self._echoes and (index := choice.get("index", 0)) not in self._begun:
                self._begun.add(index)
                choice["text"] = self._echoes[index // self._choices] + choice["text"]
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
    call = await read_call(request)
    body = FIELDS.accept(call)
    if (alternatives := body.pop("logprobs", False)) is not False:
        body.setdefault("n_probs", max(int(alternatives), 1))
    writer = _CompletionWriter(call, _echoes(body) if body.pop("echo", False) else [])
    if suffix := body.pop("suffix", ""):
        return await _fill_in(call, body, suffix, writer)
    return await answer_plainly(call, "/v1/completions", body, writer)


def _echoes(body: Json) -> list[str]:
    if "n_probs" in body:
        raise refuse("echo", "asks for the prompt's `logprobs`, which the engine lacks. Drop one.")
    prompts = [each["prompt"] for each in split_prompts(body)]
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise refuse("echo", "needs a prompt that is text. Send text, or leave it out.")
    return prompts


async def _fill_in(call: Call, body: Json, suffix: str, writer: Writer) -> web.StreamResponse:
    """Only a Go template says where a suffix goes."""
    body["messages"] = [{"role": "user", "content": typed(body.pop("prompt"), str, "prompt")}]
    return await chat.answer(call, chat.Chat(body, "prompt", think=False, suffix=suffix), writer)
