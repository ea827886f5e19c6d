"""Refusals of a request. `server.errors` gives each the shape of the client's dialect."""

from typing import TYPE_CHECKING, TypeVar, cast

import msgspec

from stoker.errors import StokerError

if TYPE_CHECKING:
    from typing_extensions import TypeForm


Value = TypeVar("Value")

CONTEXT_EXCEEDED, NO_THINKING, RERANKER = "context-exceeded", "no-thinking", "reranker"
"""The labels by which a client tells errors apart, whatever their wording."""
OVERFLOW_TYPE = "exceed_context_size_error"
"""llama-server's `type` for an input that is too long."""


class ApiError(StokerError):
    """A failure with its HTTP status. `details` are more fields of the error object."""

    def __init__(self, status: int, message: str, *, label: str = "", **details: object) -> None:
        super().__init__(message)
        self.status = status
        self.label = label
        self.details = details


class TooLongError(ApiError):
    """A prompt or an input has more tokens than the context holds."""

    def __init__(self, message: str, tokens: int, context: int, field: str | None = None) -> None:
        label = f"{CONTEXT_EXCEEDED}; tokens={tokens}; context={context}"
        super().__init__(400, message, label=label, type=OVERFLOW_TYPE)
        self.details |= {"param": field} if field else {}
        self.details |= {"n_prompt_tokens": tokens, "n_ctx": context}


class PromptTooLongError(TooLongError):
    """It has llama-server's words. The other dialects put their own before the `advice`."""

    def __init__(self, tokens: int, context: int, advice: str) -> None:
        text = f"request ({tokens} tokens) exceeds the available context size ({context} tokens)."
        super().__init__(f"{text} {advice}", tokens, context)
        self.tokens, self.context, self.advice = tokens, context, advice


def refuse(field: str, reason: str) -> ApiError:
    return ApiError(400, f"`{field}` {reason}", param=field)


def over_limit(subject: str, limit: str, advice: str, field: str | None = None) -> ApiError:
    text = f"{subject} is over the limit of {limit}. {advice}"
    return ApiError(400, text, param=field) if field else ApiError(400, text)


def typed(value: object, kind: "TypeForm[Value]", name: str) -> Value:
    """Returns the value as `kind`, or refuses the field of that name."""
    if type(value) is kind:
        return value
    try:
        return cast("Value", msgspec.convert(value, kind))
    except msgspec.ValidationError as error:
        raise refuse(name, f"is invalid: {str(error).replace('`$', f'`{name}')}.") from None
