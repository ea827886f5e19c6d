"""Takes a request's lease, and makes its prompt fit: grows the context, truncates, or refuses.

Counting tokens takes calls to the engine, so a prompt that clearly fits is not counted. One that
must be holds no slot meanwhile, and joins the queue for its slots afterwards.
"""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace

from stoker.engine.client import EngineRefusalError
from stoker.engine.protocol import Json, token_limit, with_token_limit
from stoker.inference.call import Call
from stoker.inference.errors import OVERFLOW_TYPE, ApiError, PromptTooLongError
from stoker.inference.request import Truncation
from stoker.inference.sampling import (
    OLLAMA_DEFAULTS,
    bounded,
    drafted_probabilities,
    sampling_defaults,
)
from stoker.inference.truncation import PromptInputs, Renderer, Truncator, is_oversized, reply_room
from stoker.models.model import Options
from stoker.scheduler.instance import Instance
from stoker.scheduler.launch import Window
from stoker.scheduler.lease import Lease

# What a template may add of its own, such as a default system prompt or how to call tools.
_TEMPLATE_TOKENS = 512
_MOST_CONTEXTS_WRITTEN = 10
_ADVICE = 'Send less, set a larger num_ctx, or set "truncate": true to have the text cut.'
_ADVICE_WHEN_TRUNCATING = "Send less, or set a larger num_ctx."
_ESTIMATED = "The count is estimated from the prompt's beginning."


@dataclass(frozen=True)
class Job:
    """What admission must know of a chat or a completion."""

    inputs: PromptInputs
    fields: Json
    """The request's own fields for the engine, without any defaults."""
    slots: int
    """0 if it only renders or counts."""
    truncation: Truncation
    defaults: Options = field(default_factory=dict)
    wants_logprobs: bool = False
    template_bytes: int = 0
    grows_by_turns: bool = False
    """Whether the prompt is one text that holds a conversation."""


@contextlib.asynccontextmanager
async def lease_for(call: Call, job: Job, *, defers_slots: bool = False) -> AsyncIterator[Lease]:
    """Yields the lease, which may lack its slots until `fit` has run."""
    runtime, probabilities = call.runtime, drafted_probabilities(job.fields, job.wants_logprobs)
    if job.slots and probabilities != "none":
        call = replace(call, options=replace(call.options, probabilities=probabilities))
    # Where others run, a prompt that must be counted would otherwise wait for its slots twice.
    if not (defers_slots or runtime.is_idle) and (running := runtime.running(call.model)):
        window = runtime.window(runtime.request_for(call.model, call.options), running)
        defers_slots = _needs_count(call, job, running, window)
    try:
        async with call.lease(0 if defers_slots else job.slots) as lease:
            yield lease
    except EngineRefusalError as error:
        tokens, context = error.details.get("n_prompt_tokens"), error.details.get("n_ctx")
        if error.details.get("type") == OVERFLOW_TYPE and tokens and context:
            raise _too_long(call, job, tokens, context) from None
        raise


async def fit(call: Call, lease: Lease, job: Job, renderer: Callable[[], Renderer]) -> PromptInputs:
    """Returns a prompt that fits, with the lease holding its slots.

    The lease may get another instance on the way, so `renderer` makes one for the present one.
    """
    inputs = job.inputs
    if _needs_count(call, job, lease.instance, lease.window):
        await lease.release_slots()
        inputs = await _count_and_fit(call, lease, job, renderer)
    if lease.slots != job.slots:
        await lease.acquire_slots(job.slots)
    return inputs


def with_defaults(call: Call, lease: Lease, job: Job) -> Json:
    """Returns the job's fields with the model's and the dialect's defaults, all within bounds."""
    return _with_defaults(call, job, lease.instance, lease.window)


def require_generation(lease: Lease) -> None:
    kind = lease.instance.launch.plan.facts.kind
    if kind != "generation":
        route = "/v1/rerank" if kind == "rerank" else "/v1/embeddings"
        raise ApiError(400, f"{lease.model.name} is a model for {kind}. Use it with {route}.")


async def _count_and_fit(
    call: Call, lease: Lease, job: Job, renderer: Callable[[], Renderer]
) -> PromptInputs:
    fields, window = with_defaults(call, lease, job), lease.window
    limit = token_limit(fields)
    drops_turns = job.truncation.drops_turns(lease.config)
    shortens_text = job.truncation.shortens_text(lease.config)
    truncator = Truncator(lease.instance, renderer(), job.inputs)

    # What no context could hold is refused before any reload.
    if not shortens_text and (excess := await truncator.overflow(window.largest, drops_turns)):
        raise _too_long(call, job, excess.tokens, window.largest, excess.is_estimate)

    total = await truncator.total()
    if window.tokens < min(window.largest, _wanted(lease.instance, window, total, limit)):
        largest = replace(window, tokens=window.largest)
        await lease.grow(_wanted(lease.instance, largest, total, limit))
        window, truncator = lease.window, Truncator(lease.instance, renderer(), job.inputs)

    inputs, tokens = job.inputs, total
    if drops_turns:
        num_keep = fields.get("n_keep", OLLAMA_DEFAULTS["num_keep"])
        inputs, tokens = await truncator.truncate(
            window.tokens, limit, num_keep, in_steps=job.grows_by_turns, shortens_text=shortens_text
        )
    if tokens >= window.tokens:
        raise _too_long(call, job, total, window.tokens)
    if inputs != job.inputs:
        call.report_truncated(max(total - tokens, 1))
    return inputs


def _needs_count(call: Call, job: Job, instance: Instance, window: Window) -> bool:
    media = job.inputs.media
    size = (job.inputs.without_media() if media else job.inputs).size
    if window.largest == instance.abilities.context and not job.truncation.drops_turns(call.config):
        # The engine refuses as well, but only once it has read all, while others wait their turn.
        # It would also unpack all images first.
        return is_oversized(size, window.largest) or len(media) > 1
    if media:
        return True
    most = size + job.template_bytes + _TEMPLATE_TOKENS  # A token takes at least a byte.
    limit = token_limit(_with_defaults(call, job, instance, window))
    return _wanted(instance, window, most, limit) > window.tokens


def _wanted(instance: Instance, window: Window, prompt: int, limit: int | None) -> int:
    """Returns the context that serves so many tokens and their reply."""
    wanted = prompt + reply_room(window.tokens, limit)
    if not instance.launch.request.config.request_context:
        return wanted
    # The loaded context is someone's choice, which must not end this reply sooner than its own.
    return max(wanted, window.planned if limit is None else min(prompt + limit, window.planned))


def _with_defaults(call: Call, job: Job, instance: Instance, window: Window) -> Json:
    fields = sampling_defaults(call.config, call.options.options, defaults=job.defaults)
    fields = bounded(fields | job.fields, instance.abilities.context)
    if call.options.shifts and token_limit(fields) is None:
        return with_token_limit(fields, _MOST_CONTEXTS_WRITTEN * window.tokens)
    return fields


def _too_long(
    call: Call, job: Job, tokens: int, context: int, is_estimate: bool = False
) -> PromptTooLongError:
    advice = _ADVICE_WHEN_TRUNCATING if job.truncation.shortens_text(call.config) else _ADVICE
    return PromptTooLongError(tokens, context, f"{_ESTIMATED} {advice}" if is_estimate else advice)
