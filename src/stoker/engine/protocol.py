"""What stoker reads in llama-server's requests and replies. Everything else passes untouched."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
GENERATING_ROUTES = frozenset((CHAT, "/completion", "/v1/completions", "/infill"))
"""These take the slot that their `id_slot` names."""
TRANSCRIPTION = "/v1/audio/transcriptions"
UNPINNED_ROUTES = frozenset(
    ("/embedding", "/embeddings", "/v1/embeddings", "/v1/rerank", "/v1/audio/speech", TRANSCRIPTION)
)
"""These take a slot too, but cannot be told which."""
ADAPTERS = "/lora-adapters"

_LIMITS = ("n_predict", "max_tokens")


class Timings(NamedTuple):
    """The engine's running totals for one reply, under its own names."""

    cache_n: int = 0
    prompt_n: int = 0
    prompt_ms: float = 0
    prompt_per_second: float = 0
    predicted_n: int = 0
    predicted_ms: float = 0
    predicted_per_second: float = 0
    draft_n: int = 0
    draft_n_accepted: int = 0

    @classmethod
    def of(cls, reported: Json) -> Self:
        """Counts a missing figure as 0, and also null, which is the rate of no tokens."""
        return cls._make([reported.get(name) or 0 for name in cls._fields])


@dataclass(slots=True)
class Chunk:
    """One event of a streamed reply, read alike for chats, completions and the native routes."""

    raw: Json
    """The event as the engine sent it."""
    index: int | None
    """The choice that it belongs to. None for a chunk that carries only the usage."""
    text: str
    thinking: str
    tool_calls: list[Json]
    finish_reason: str | None
    """As the OpenAI routes give it. The native routes have `stop_type` in `raw`."""
    is_last: bool
    """Whether its choice has ended."""
    timings: Timings | None

    @classmethod
    def of(cls, raw: Json) -> Self:
        timings = Timings.of(reported) if (reported := raw.get("timings")) else None
        if "choices" not in raw:
            # `response_fields` may have removed `stop` from the last event, but from no other.
            text, is_last = raw.get("content") or "", raw.get("stop") is not False
            return cls(raw, raw.get("index", 0), text, "", [], None, is_last, timings)
        if not raw["choices"]:
            return cls(raw, None, "", "", [], None, True, timings)
        choice = raw["choices"][0]
        delta, finish_reason = choice.get("delta") or {}, choice.get("finish_reason")
        return cls(
            raw,
            choice.get("index", 0),
            delta.get("content") or choice.get("text") or "",
            delta.get("reasoning_content") or "",
            delta.get("tool_calls") or [],
            finish_reason,
            bool(finish_reason),
            timings,
        )


def takes_slot(path: str, body: object) -> bool:
    """Whether the request computes in a slot, or changes what the slots compute."""
    is_rescaling = path == ADAPTERS and body is not None
    return is_rescaling or path in GENERATING_ROUTES or path in UNPINNED_ROUTES


def chunks_of_whole(reply: object) -> list[Chunk]:
    """Reads an unstreamed reply as final chunks. The reply to several prompts is a list."""
    parts = reply if isinstance(reply, list) else [reply]
    return [Chunk.of(part) for part in parts if isinstance(part, dict)]


def token_limit(body: Json) -> int | None:
    limit = next((body[name] for name in _LIMITS if name in body), None)
    return limit if isinstance(limit, int) and limit >= 0 else None


def with_token_limit(body: Json, limit: int) -> Json:
    return body | dict.fromkeys(_LIMITS, limit)


def choice_count(body: Json) -> int:
    return int(body.get("n_cmpl") or body.get("n") or 1)


def split_prompts(body: Json) -> list[Json]:
    """Returns one request for each prompt. A list that holds a number is one prompt, as tokens."""
    prompt = body.get("prompt")
    if not isinstance(prompt, list) or any(isinstance(part, int) for part in prompt):
        return [body]
    return [body | {"prompt": each} for each in prompt] or [body]


def slots_needed(body: Json) -> int:
    return choice_count(body) * len(split_prompts(body))
