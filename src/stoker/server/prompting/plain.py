"""The routes that take a prompt as it is, and whose reply is relayed."""

from dataclasses import dataclass

from aiohttp import web

from stoker.inference.request_shape import slots_needed, split_prompts
from stoker.inference.sampling import check_choices
from stoker.scheduler.instance import Instance, Json
from stoker.server.chat import require_generation
from stoker.server.prompting.draft import Draft
from stoker.server.prompting.infill import InfillForm, infill_draft
from stoker.server.prompting.leasing import Job, fitted
from stoker.server.prompting.media_room import require_media_room
from stoker.server.prompting.quoting import Quoter
from stoker.server.replies import Writer, respond
from stoker.server.schemas.check import checked
from stoker.server.schemas.requests import for_native_route
from stoker.server.services import Call
from stoker.server.sources import Relay
from stoker.server.vetting import vet


@dataclass(frozen=True)
class _PlainForm:
    instance: Instance
    body: Json

    @property
    def quoter(self) -> Quoter:
        return Quoter(self.instance)

    def _request(self, draft: Draft) -> Json:
        text = draft.messages[0].get("content")
        return self.body if text is None else self.body | {"prompt": text}

    async def request(self, draft: Draft) -> Json:
        return self._request(draft)

    async def text(self, draft: Draft) -> str:
        """The longest prompt that is a text."""
        prompts = (body["prompt"] for body in split_prompts(self._request(draft)))
        return max((prompt for prompt in prompts if isinstance(prompt, str)), key=len, default="")

    async def count(self, draft: Draft) -> int:
        """Of the longest prompt. One with media is left for the engine to measure."""
        prompts = [body["prompt"] for body in split_prompts(self._request(draft))]
        countable = (prompt for prompt in prompts if isinstance(prompt, str | list))
        return max([await self.instance.count_tokens(prompt) for prompt in countable], default=0)


async def answer_plainly(call: Call, path: str, body: Json, writer: Writer) -> web.StreamResponse:
    await vet(call, body, "prompt")

    is_infill, prompt = path == "/infill", body.get("prompt")

    def form(instance: Instance, whole: Json) -> _PlainForm | InfillForm:
        require_generation(call, instance)
        return InfillForm(instance, whole) if is_infill else _PlainForm(instance, whole)

    if is_infill:
        path, draft = "/completion", infill_draft(body)
    else:  # Only a single text can be cut.
        draft = Draft([{"content" if isinstance(prompt, str) else "prompts": prompt}])
    job = Job(body, draft, form, grows_by_turns=True)
    async with fitted(call, job, slots_needed(body)) as ready:
        await require_media_room(ready.instance, prompt, "prompt")
        request = await for_native_route(await ready.form.request(ready.draft))
        check_choices(request, ready.instance.added_bos)
        source = checked(Relay(ready.instance, path, request), body)
        return await respond(call, source, writer, bool(body.get("stream")))
