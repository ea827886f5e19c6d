"""How much a request to the engine asks for: its prompts, its choices and its limit."""

from stoker.launch.speculation import Probabilities
from stoker.scheduler.instance import Json

_LIMITS = ("n_predict", "max_tokens")


def token_limit(body: Json) -> int | None:
    limit = next((body[name] for name in _LIMITS if name in body), None)
    return limit if isinstance(limit, int) and limit >= 0 else None


def with_token_limit(body: Json, limit: int) -> Json:
    return body | dict.fromkeys(_LIMITS, limit)


def drafted_probabilities(body: Json) -> Probabilities:
    """Those that it wants of tokens that could be drafted, which a reply's first never is."""
    if not (body.get("logprobs") or body.get("n_probs")) or token_limit(body) in (0, 1):
        return "none"
    return "sampled" if body.get("post_sampling_probs") else "logits"


def choice_count(body: Json) -> int:
    return int(body.get("n_cmpl") or body.get("n") or 1)


def split_prompts(body: Json) -> list[Json]:
    """One request for each prompt. A list that holds a number is one prompt, given as tokens."""
    prompt = body.get("prompt")
    if not isinstance(prompt, list) or any(isinstance(part, int) for part in prompt):
        return [body]
    return [body | {"prompt": each} for each in prompt] or [body]


def slots_needed(body: Json) -> int:
    return choice_count(body) * len(split_prompts(body))
