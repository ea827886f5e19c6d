"""Runs one model on a stoker server: chat, embeddings and reranking.

It uses Ollama's routes, so a model answers with its Modelfile's template and parameters.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from stoker.client.http import Client, OnHeaders, OnText, Summary
from stoker.describe import Shown
from stoker.models.model import Options, OptionValue


@dataclass(frozen=True)
class ClientMessage:
    role: Literal["system", "user", "assistant"]
    text: str
    images: tuple[str, ...] = ()
    """In base64, so that a recorded chat outlives the files."""
    thinking: str = ""

    def as_json(self) -> dict[str, object]:
        extras = {"images": list(self.images), "thinking": self.thinking}
        present = {name: value for name, value in extras.items() if value}
        return {"role": self.role, "content": self.text, **present}


@dataclass(kw_only=True)
class CallOptions:
    """The settings of one call. What is None is left to the model and the server."""

    parameters: dict[str, OptionValue] = field(default_factory=dict)
    """Ollama's options, such as `temperature` and `num_ctx`."""
    keep_alive: float | None = None
    """In seconds. A negative number is for ever."""
    truncate: bool | None = None
    think: bool | str | None = None
    reply_format: Literal["json"] | dict[str, Any] | None = None
    """Any JSON object, or one of this schema."""


class EmbedReply(Summary, kw_only=True):
    embeddings: list[list[float]]


class _Debug(msgspec.Struct):
    rendered_template: str = ""


class _Rendered(msgspec.Struct):
    debug: _Debug = msgspec.field(name="_debug_info")


class _Slots(msgspec.Struct):
    total_slots: int


class _Context(msgspec.Struct):
    context: int


class _Score(msgspec.Struct):
    index: int
    relevance_score: float


class _Ranking(msgspec.Struct):
    results: list[_Score]


@dataclass(frozen=True)
class ModelClient:
    """A model on a server. `stoker.connect.Connector` makes one."""

    client: Client
    name: str

    async def describe(self, system: str = "", parameters: Options | None = None) -> Shown:
        """Returns what `show` tells, with `system` and `parameters` over the model's own."""
        body = {"model": self.name, "system": system, "options": parameters or {}}
        return await self.client.fetch(Shown, "/api/show", body)

    async def load(self, options: CallOptions, *, embeds: bool) -> None:
        """Has the server load the model, or reload it if `options` need another launch."""
        # With a keep_alive of 0, this request would unload the model.
        body = self._body(options) | {"keep_alive": options.keep_alive or None}
        if embeds:
            await self.client.fetch(Summary, "/api/embed", body | {"input": []})
        else:
            body |= {"messages": [], "stream": False, "think": options.think}
            await self.client.fetch(Summary, "/api/chat", body)

    async def slots(self) -> int:
        """Returns how many requests run side by side. The server loads the model to tell."""
        return (await self.client.fetch(_Slots, "/props", query={"model": self.name})).total_slots

    async def context(self) -> int:
        """Loads the model, and returns the most tokens that one request can use."""
        query = {"model": self.name}
        return (await self.client.fetch(_Context, "/stoker/context", query=query)).context

    async def chat(
        self,
        messages: Sequence[ClientMessage],
        options: CallOptions,
        on_text: OnText,
        on_headers: OnHeaders,
    ) -> Summary:
        """Passes the reply's text to `on_text` as it arrives."""
        body = self._chat_body(messages, options)
        return await self.client.ollama_chat(body, on_text, on_headers)

    async def render(
        self, messages: Sequence[ClientMessage], options: CallOptions, on_headers: OnHeaders
    ) -> str:
        """Returns the prompt that the model would get for a chat."""
        body = self._chat_body(messages, options) | {"stream": False, "_debug_render_only": True}
        rendered = await self.client.fetch(_Rendered, "/api/chat", body, on_headers=on_headers)
        return rendered.debug.rendered_template

    async def embed(
        self,
        texts: Sequence[str],
        options: CallOptions,
        dimensions: int | None,
        on_headers: OnHeaders | None = None,
    ) -> EmbedReply:
        body = self._body(options) | {"input": texts, "dimensions": dimensions}
        return await self.client.fetch(EmbedReply, "/api/embed", body, on_headers=on_headers)

    async def rerank(self, query: str, documents: Sequence[str]) -> list[float]:
        """Returns each document's score, in the order of `documents`."""
        body = {"model": self.name, "query": query, "documents": documents}
        results = (await self.client.fetch(_Ranking, "/v1/rerank", body)).results
        return [score.relevance_score for score in sorted(results, key=lambda score: score.index)]

    def _body(self, options: CallOptions) -> dict[str, object]:
        """Returns the fields that every route takes. Ollama's dialect reads null as absent."""
        return {
            "model": self.name,
            "options": options.parameters,
            "keep_alive": options.keep_alive,
            "truncate": options.truncate,
        }

    def _chat_body(
        self, messages: Sequence[ClientMessage], options: CallOptions
    ) -> dict[str, object]:
        return self._body(options) | {
            "messages": [message.as_json() for message in messages],
            "format": options.reply_format,
            "think": options.think,
        }
