"""A reply that is either tool calls or text in a format, as the model chooses.

The engine has one grammar: for calls, or for the format. So the model first answers with its tools
and no format, and nothing is sent until it calls one. If it does not, it answers again, held to the
format, from the prompt that is now cached. One grammar for both would have it choose in a syntax
that it was not trained to call tools in.
"""

from dataclasses import dataclass, replace

from stoker.inference.generation import Send
from stoker.inference.request_shape import choice_count
from stoker.scheduler.instance import Json
from stoker.server.prompting.draft import Draft
from stoker.server.prompting.forms import ChatForm, FinishedForm
from stoker.server.sources import collected
from stoker.server.tools import without_format

# Models announce a call in a sentence or two. More characters than this are an answer.
_LONGEST_PREAMBLE = 600


class _DoesNotCallError(Exception):
    """The reply is an answer in prose."""


@dataclass(frozen=True)
class CallOrFormat:
    form: ChatForm
    """Its body is that of a stream, with the format and a `tool_choice` of none."""
    draft: Draft

    async def whole(self) -> Json | list[Json]:
        return await collected(self, self.form.body)

    async def stream(self, send: Send) -> None:
        identity: Json = {}
        for index in range(choice_count(self.form.body)):

            async def send_as_choice(chunks: list[Json], index: int = index) -> None:
                for chunk in chunks:
                    chunk |= {k: identity.setdefault(k, chunk.get(k)) for k in ("id", "created")}
                    for choice in chunk["choices"]:
                        choice["index"] = index
                await send(chunks)

            body = self.form.body | {"n": 1, "n_cmpl": 1}
            if body.get("seed", -1) != -1:
                body["seed"] += index
            try:
                await self._call(body, send_as_choice)
            except _DoesNotCallError:
                if isinstance(self.form, FinishedForm) and self.form.template:
                    body["tool_choice"] = "auto"  # As in Ollama, a format may spell out a call.
                await self._ask(body, send_as_choice)

    async def _call(self, body: Json, send: Send) -> None:
        held: list[Json] = []
        text, calls, is_cut = "", False, False

        async def forward(chunks: list[Json]) -> None:
            nonlocal held, text, calls, is_cut
            for choice in (choice for chunk in chunks for choice in chunk["choices"]):
                if said := choice["delta"].get("content"):  # It would not fit the format.
                    text += said
                    choice["delta"]["content"] = None
                    choice.pop("logprobs", None)
                calls = calls or bool(choice["delta"].get("tool_calls"))
                is_cut = is_cut or choice.get("finish_reason") == "length"
            held += chunks
            if calls:
                ready, held = held, []
                await send(ready)
            elif len(text) > _LONGEST_PREAMBLE:
                raise _DoesNotCallError

        await self._ask(without_format(body) | {"tool_choice": "auto"}, forward)
        if calls:
            return
        if text.strip() or not is_cut:
            raise _DoesNotCallError
        await send(held)  # Its tokens ran out before it chose, as they would a second time.

    async def _ask(self, body: Json, send: Send) -> None:
        source = await replace(self.form, body=body).source(self.draft)
        await source.stream(send)
