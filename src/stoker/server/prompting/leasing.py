"""Takes a lease on an instance whose context holds the prompt: growing it, cutting, or refusing."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from stoker.inference.cutting import reply_room
from stoker.inference.request_shape import drafted_probabilities, token_limit, with_token_limit
from stoker.inference.sampling import OLLAMA_DEFAULTS, bounded, sampling_defaults
from stoker.models.model import Options
from stoker.scheduler.instance import Instance, Json
from stoker.scheduler.launch import Window
from stoker.server.prompting.context_tokens import read_context
from stoker.server.prompting.draft import Draft
from stoker.server.prompting.fitting import Fitter, Form, is_oversized
from stoker.server.prompting.overflow import rewording_overflow, too_long
from stoker.server.prompting.quoting import Quoter, control_tokens_of
from stoker.server.services import Call, report_truncated

AnyForm = TypeVar("AnyForm", bound=Form)

# What a template may add of its own, such as a default system prompt or how to call tools.
_TEMPLATE_TOKENS = 512
_MOST_CONTEXTS_WRITTEN = 10


@dataclass(frozen=True)
class Job(Generic[AnyForm]):
    body: Json
    draft: Draft
    form: Callable[[Instance, Json], AnyForm]
    """From the body with its defaults. It refuses what the instance cannot do."""
    cuts: bool | None = None
    defaults: Options = field(default_factory=dict)
    context: tuple[int, ...] = ()
    """Tokens whose text goes before the draft."""
    is_measured: bool = True
    """If not, the draft stays as it is, whatever its length."""
    template_bytes: int = 0
    grows_by_turns: bool = False
    """The draft is one text that holds a conversation."""


@dataclass(frozen=True)
class Fitted(Generic[AnyForm]):
    instance: Instance
    form: AnyForm
    draft: Draft


@contextlib.asynccontextmanager
async def fitted(call: Call, job: Job[AnyForm], slots: int) -> AsyncIterator[Fitted[AnyForm]]:
    """A prompt that clearly fits takes one lease, and no call to the engine."""
    if slots:
        probabilities = drafted_probabilities(job.body)
        call = replace(call, terms=replace(call.terms, probabilities=probabilities))
    async with contextlib.AsyncExitStack() as held:
        held.enter_context(rewording_overflow(call))
        lease = await held.enter_async_context(contextlib.AsyncExitStack())
        running = call.services.runtime.running(call.model)
        holding = 0 if running and _needs_count(call, job, running) else slots
        instance = await lease.enter_async_context(call.lease(holding))
        if job.context:
            quoter = Quoter(instance, control_tokens_of(call, instance))
            earlier = await read_context(quoter, job.context)
            job = replace(job, draft=replace(job.draft, earlier=earlier))
        draft = job.draft
        if _needs_count(call, job, instance):
            if holding:
                holding, instance = 0, await exchange(lease, call.lease(0))
            instance, draft = await _fit(call, job, instance, lease)
        if holding != slots:
            # The model may have been unloaded meanwhile, and be loading for a smaller num_ctx.
            fitting = call.needing(instance.launch.plan.request_context)
            instance = await exchange(lease, fitting.lease(slots))
        yield Fitted(instance, job.form(instance, _with_defaults(call, job, instance)), draft)


def _with_defaults(call: Call, job: Job[AnyForm], instance: Instance) -> Json:
    terms = call.terms
    body = sampling_defaults(call.config, terms.options, defaults=job.defaults) | job.body
    body = bounded(body, instance.abilities.context)
    if terms.shifts and token_limit(body) is None:
        return with_token_limit(body, _MOST_CONTEXTS_WRITTEN * call.window(instance).tokens)
    return body


async def _fit(
    call: Call, job: Job[AnyForm], instance: Instance, lease: contextlib.AsyncExitStack
) -> tuple[Instance, Draft]:
    body = _with_defaults(call, job, instance)
    limit, window = token_limit(body), call.window(instance)
    fitter = Fitter(instance, job.form(instance, body), job.draft)
    cuts, cuts_text = call.cuts(job.cuts), call.cuts_text(job.cuts)
    if not cuts_text and (excess := await fitter.overflow(window.largest, drops_turns=cuts)):
        raise too_long(call, excess.tokens, window.largest, is_estimate=excess.is_estimate)
    total = await fitter.total()
    if window.largest > window.tokens and _wanted(instance, window, total, limit) > window.tokens:
        wanted = _wanted(instance, replace(window, tokens=window.largest), total, limit)
        instance = await exchange(lease, call.needing(wanted).lease(0))
        window = call.window(instance)
        fitter = Fitter(instance, job.form(instance, body), job.draft)
    draft, tokens = job.draft, total
    if cuts:
        num_keep = body.get("n_keep", OLLAMA_DEFAULTS["num_keep"])
        draft, tokens = await fitter.cut(
            window.tokens, limit, num_keep, in_steps=job.grows_by_turns, cuts_text=cuts_text
        )
    if tokens >= window.tokens:
        raise too_long(call, total, window.tokens)
    if draft != job.draft:
        report_truncated(call, max(total - tokens, 1))
    return instance, draft


def _needs_count(call: Call, job: Job[AnyForm], instance: Instance) -> bool:
    if not job.is_measured:
        return False
    window = call.window(instance)
    size = job.draft.without_media().size(job.body.get("tools"))
    if window.largest == instance.abilities.context and not call.cuts(job.cuts):
        # The engine refuses as well, but only once it has read all, while others wait their turn.
        # It would also unpack all images first.
        return is_oversized(size, window.largest) or len(list(job.draft.media)) > 1
    if any(job.draft.media):
        return True
    most = size + job.template_bytes + _TEMPLATE_TOKENS  # A token takes at least a byte.
    limit = token_limit(_with_defaults(call, job, instance))
    return _wanted(instance, window, most, limit) > window.tokens


def _wanted(instance: Instance, window: Window, prompt: int, limit: int | None) -> int:
    """The context that serves so many tokens and their reply."""
    wanted = prompt + reply_room(window.tokens, limit)
    if not instance.launch.request.config.request_context:
        return wanted
    # The loaded context is someone's choice, which must not end this reply sooner than its own.
    return max(wanted, window.planned if limit is None else min(prompt + limit, window.planned))


async def exchange(
    held: contextlib.AsyncExitStack, lease: AbstractAsyncContextManager[Instance]
) -> Instance:
    """Leaves one lease as the next joins the queue, so that a keep_alive of 0 unloads nothing."""
    leaving = asyncio.create_task(held.pop_all().aclose())
    try:
        return await held.enter_async_context(lease)
    finally:
        await asyncio.shield(leaving)
