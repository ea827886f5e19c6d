"""OpenAI's older completions."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from aiohttp import web

from stoker.engine.protocol import Json, choice_count, split_prompts
from stoker.inference.chat import generate_chat
from stoker.inference.completion import generate_completion
from stoker.inference.errors import refuse, typed
from stoker.inference.events import Event
from stoker.inference.request import ChatRequest, Count, Message, Thinking, Truncation
from stoker.server.fields import ACCOUNT_HINTS, SAMPLING, Fields, chat_request
from stoker.server.openai.chat import ChatCompletionWriter
from stoker.server.openai.tools import CallShapes
from stoker.server.replies import DONE, ChunkWriter, respond
from stoker.server.services import read_call

FIELDS = Fields(
    required=("prompt",),
    types={**SAMPLING, "logprobs": Count | bool, "suffix": str, "echo": bool},
    hints=(*ACCOUNT_HINTS, "best_of"),
)


async def complete(request: web.Request) -> web.StreamResponse:
    call, given = await read_call(request)
    body = FIELDS.accept(call, given)
    if (alternatives := body.pop("logprobs", False)) is not False:
        body.setdefault("n_probs", max(int(alternatives), 1))
    writer = _CompletionWriter(
        call.model.name, given, _echoes(body) if body.pop("echo", False) else []
    )
    streams = body.get("stream", False)
    if suffix := body.pop("suffix", ""):
        chat = _fill_in(body, suffix)
        return await respond(
            request, generate_chat(call, chat), _MiddleWriter(writer, chat), streams
        )
    truncation = Truncation(body.pop("truncate", None))
    chunks = generate_completion(call, "/v1/completions", body, truncation)
    return await respond(request, chunks, writer, streams)


class _CompletionWriter(ChunkWriter):
    """The engine gives logprobs in the chat's shape; OpenAI's own for this route is added."""

    terminator = DONE

    def __init__(self, model: str, body: Json, echoes: list[str]) -> None:
        super().__init__(model)
        self._echoes, self._choices = echoes, choice_count(body)
        self._begun = set[int]()
        self._alternatives = body.get("logprobs")
        prompt = body["prompt"]
        self._prompt_length = len(prompt) if isinstance(prompt, str) else 0
        self._written = Counter[int]()

    def edit(self, reply: Json) -> Json:
        reply["object"] = "text_completion"
        for choice in reply.get("choices", []):
            if self._echoes and (index := choice.get("index", 0)) not in self._begun:
                self._begun.add(index)
                choice["text"] = self._echoes[index // self._choices] + choice["text"]
            if tokens := (choice.get("logprobs") or {}).get("content"):
                choice["logprobs"] |= self._columns(tokens, choice.get("index", 0))
        return super().edit(reply)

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


class _MiddleWriter(ChatCompletionWriter):
    """Writes a filled-in middle, which is made as a chat is, in the shape of a completion."""

    def __init__(self, writer: _CompletionWriter, chat: ChatRequest) -> None:
        super().__init__(writer.model, chat, CallShapes({}))
        self._writer = writer

    def write(self, item: Event) -> Iterable[Json]:
        return map(self._as_completion, super().write(item))

    def whole(self, items: list[Event]) -> Json:
        return self._as_completion(super().whole(items))

    def _as_completion(self, reply: Json) -> Json:
        for choice in reply["choices"]:
            said = choice.pop("message", None) or choice.pop("delta")
            choice |= {"text": said.get("content") or "", "logprobs": choice.get("logprobs")}
        return self._writer.edit(reply)


def _fill_in(body: Json, suffix: str) -> ChatRequest:
    """Only a Go template says where a suffix goes, so the request becomes a chat."""
    chat = chat_request(body, [Message("user", typed(body.pop("prompt"), str, "prompt"))])
    return replace(chat, messages_field="prompt", thinking=Thinking(False), suffix=suffix)


def _echoes(body: Json) -> list[str]:
    if "n_probs" in body:
        raise refuse("echo", "asks for the prompt's `logprobs`, which the engine lacks. Drop one.")
    prompts = [each["prompt"] for each in split_prompts(body)]
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise refuse("echo", "needs a prompt that is text. Send text, or leave it out.")
    return prompts
