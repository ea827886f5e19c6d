"""The refusal of a prompt that is too long, in the words that each dialect's agents look for."""

import contextlib
from collections.abc import Iterator

from stoker.scheduler.instance import EngineRefusalError
from stoker.server.errors import ApiError, speaks_ollama
from stoker.server.services import Call

_TYPE = "exceed_context_size_error"
_ADVICE = 'Send less, set a larger num_ctx, or set "truncate": true to have the text cut.'
_ADVICE_AFTER_CUTS = "Send less, or set a larger num_ctx."


def too_long(call: Call, tokens: int, window: int, *, is_estimate: bool = False) -> ApiError:
    path, details = call.request.path, {"type": _TYPE, "n_prompt_tokens": tokens, "n_ctx": window}
    if speaks_ollama(call.request):
        text = f"the input length exceeds the context length: {tokens} tokens for {window}."
    elif "/v1/messages" in path:
        text = f"prompt is too long: {tokens} tokens > {window} maximum."
    elif "/v1/" in path or path.endswith(("/chat/completions", "/responses")):
        details["code"] = "context_length_exceeded"
        text = (
            f"This model's maximum context length is {window} tokens. However, your messages "
            f"resulted in {tokens} tokens, which exceeds the available context size."
        )
    else:
        text = f"request ({tokens} tokens) exceeds the available context size ({window} tokens)."
    if is_estimate:
        text += " The count is estimated from the prompt's beginning."
    advice = _ADVICE_AFTER_CUTS if call.cuts_text() else _ADVICE
    return ApiError(400, f"{text} {advice}", **details)


@contextlib.contextmanager
def rewording_overflow(call: Call) -> Iterator[None]:
    try:
        yield
    except EngineRefusalError as error:
        tokens, window = error.details.get("n_prompt_tokens"), error.details.get("n_ctx")
        if error.details.get("type") == _TYPE and tokens and window:
            raise too_long(call, tokens, window) from None
        raise
