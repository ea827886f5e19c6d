"""A loaded model: its running engine, and what that engine reported of it."""

import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from stoker.engine.client import EngineClient, EngineRefusalError
from stoker.engine.log import LoggedPlacement, read_placement
from stoker.engine.process import EngineProcess
from stoker.engine.protocol import CHAT, Json, takes_slot
from stoker.errors import EngineError
from stoker.kvcache.manager import CacheSetup
from stoker.kvcache.pool import SharedContext
from stoker.launch.config import longest_draft
from stoker.launch.plan import LaunchPlan
from stoker.notes import Note
from stoker.scheduler.launch import Launch
from stoker.telemetry.timings import TimingStore
from stoker.templates.choice import jinja_capabilities

if TYPE_CHECKING:
    import aiohttp


_MESSAGE_NAME = re.compile(r"""(message|msg)(\.name|(\[|\.get\()["']name)""")
# One core without SIMD does about this many operations a second.
_SLOWEST_FLOPS = 1e9
# Throttling, other programs, and threads that wait for each other can all slow a machine.
_WORST_SLOWDOWN = 50
_NO_TOKEN = -1


@dataclass(frozen=True)
class Abilities:
    """What the engine says that the loaded model can do."""

    context: int
    """Tokens that one request may use."""
    slots: int
    describes_tools: bool
    defers_tools: bool
    renders_tool_calls: bool
    renders_names: bool
    thinks: bool
    media: frozenset[str]
    """The inputs that it takes, among `vision`, `audio` and `video`."""

    @classmethod
    def from_props(cls, props: Json) -> "Abilities":
        template = props.get("chat_template", "") + props.get("chat_template_tool_use", "")
        # Older engines report no capabilities, and none covers the separate template for tools.
        caps = {} if "chat_template_tool_use" in props else props.get("chat_template_caps", {})
        return cls(
            context=props["default_generation_settings"]["n_ctx"],
            slots=props["total_slots"],
            describes_tools=caps.get("supports_tools", "tools" in template),
            defers_tools="defer_loading" in template,
            renders_tool_calls=caps.get("supports_tool_calls", "tool_calls" in template),
            renders_names=bool(_MESSAGE_NAME.search(template)),
            thinks="thinking" in jinja_capabilities(template),
            media=frozenset(name for name, on in props.get("modalities", {}).items() if on),
        )


class Watcher(Protocol):
    """Diagnoses one launch while it runs. The server hands the scheduler the doctor's."""

    @property
    def notes(self) -> tuple[Note, ...]: ...

    async def accept(self, placement: LoggedPlacement) -> None:
        """Examines the finished load, and raises if the model must not be served like that."""

    def announce(self) -> None:
        """Logs the notes that are new."""

    async def catch_up(self) -> None:
        """Brings the notes up to the last reply. Before the first it costs nothing."""

    async def explain_failure(self, error: EngineError) -> str:
        """Returns the message of a failed load, after any cause that can be found for it."""

    async def close(self) -> None: ...


class Instance:
    """Its own calls are those that take no slot, and so have no caller. Others need a `Lease`."""

    abilities: Abilities
    description: Json
    """The engine's own entry for the model in /v1/models."""
    added_bos: str
    """The text of the token that the engine puts before every prompt, if there is one."""
    media_marker: str
    scales: object = None
    """The adapters' scales that it was last given."""

    def __init__(
        self,
        launch: Launch,
        process: EngineProcess,
        cache: CacheSetup,
        timings: TimingStore,
        watch: Watcher,
    ) -> None:
        self.launch = launch
        self.process = process
        self.timings = timings
        self.watch = watch
        self.client = EngineClient(process)
        self.allocator = cache.allocator(self.client.call)
        """None where the engine chooses the slots itself."""
        self.shared_context: SharedContext | None = None
        """Set when its slots draw on one KV cache."""
        self.placement = read_placement("")
        process.watchdog.longest_batch = lambda: longest_batch(launch.plan, timings.prefill_rate)

    @property
    def cuda_bytes(self) -> int:
        return sum(size for name, size in self.placement.buffers.items() if name.startswith("CUDA"))

    async def wait_until_ready(self, stall_seconds: float) -> None:
        await self.process.wait_until_ready(stall_seconds)
        props = await self.call("/props")
        self.abilities = Abilities.from_props(props)
        self.added_bos = props.get("bos_token", "") if await self.count_tokens("") else ""
        self.media_marker = props.get("media_marker", "<__media__>")
        self.description = (await self.call("/v1/models"))["data"][0]
        self.placement = read_placement(self.process.log.startup())
        if self.launch.plan.is_unified and self.abilities.slots > 1:
            pool = max(self.launch.plan.padded_context, self.abilities.context)
            drafted = longest_draft(self.launch.plan.config)
            self.shared_context = SharedContext(pool, drafted)

    def open(
        self, path: str, body: object = None
    ) -> AbstractAsyncContextManager["aiohttp.ClientResponse"]:
        _require_slotless(path, body)
        return self.client.open(path, body)

    async def call(self, path: str, body: object = None) -> Any:
        _require_slotless(path, body)
        return await self.client.call(path, body)

    async def count_tokens(self, text: str | list[str | int]) -> int:
        return len((await self.call("/tokenize", {"content": text, "add_special": True}))["tokens"])

    async def tokenize(self, text: str | list[str | int], *, obeys: bool = True) -> list[int]:
        """Adds no special tokens. Unless it `obeys` them, control tokens are read as text."""
        asked = {"content": text, "parse_special": obeys}
        return list((await self.call("/tokenize", asked))["tokens"])

    async def tokenize_each(self, items: Iterable[list[str]], *, obeys: bool) -> list[list[int]]:
        """Tokenizes many lists of texts in one call: the engine passes a number between through."""
        content: list[str | int] = []
        for texts in items:
            content += [_NO_TOKEN, *texts]
        each: list[list[int]] = []
        for token in await self.tokenize(content, obeys=obeys):
            if token == _NO_TOKEN:
                each.append([])
            else:
                each[-1].append(token)
        return each

    async def apply_template(self, body: Json) -> str:
        return str((await self.call("/apply-template", body))["prompt"])

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str((await self.call("/detokenize", {"tokens": tokens}))["content"])

    async def count_chat_tokens(self, body: Json) -> int:
        try:
            return int((await self.call(f"{CHAT}/input_tokens", body))["input_tokens"])
        except EngineRefusalError as error:
            if error.status != 404:
                raise
        # Older engines lack that route; this way counts an image as its marker alone.
        return await self.count_tokens(await self.apply_template(body))


def _require_slotless(path: str, body: object) -> None:
    """Without a caller, a request could reuse or leave tokens in another owner's slot."""
    if takes_slot(path, body):
        raise ValueError(f"{path} takes a slot, so it must be called through a Lease.")


def longest_batch(plan: LaunchPlan, prefill_rate: float | None) -> float:
    """Returns the seconds that a working engine may take over one batch, showing no progress.

    That is a full batch at the end of a full context, and the figure errs far on the long side.
    """
    facts = plan.facts
    layers, width = (facts.hparams.get(name, 0) for name in ("block_count", "embedding_length"))
    attention = layers * width if isinstance(layers, int) and isinstance(width, int) else 0
    token_flops = 2 * facts.parameters + 4 * attention * plan.padded_context
    tokens = min(plan.config.batch, plan.padded_context)
    seen_flops = 2 * facts.parameters * (prefill_rate or 0)
    return tokens * token_flops / max(_SLOWEST_FLOPS, seen_flops / _WORST_SLOWDOWN)
