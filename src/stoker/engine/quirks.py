"""Where llama.cpp's server does what no client expects, and what stoker does about it.

`QUIRKS` lists each with the builds that are known to have it, so that its workaround can go when
they do. stoker applies every workaround to every engine, because a build from source may report
any number. The corrections that need only a body or a chunk are in this module.
"""

import re
from typing import NamedTuple

from stoker.engine.protocol import Chunk, Json

EMBEDDED = "b11549, the embedded engine"
CURRENT = f"{EMBEDDED}; commit f5e6915"
ANY = "No build is known to be without it"


class Quirk(NamedTuple):
    builds: str
    fault: str
    workaround: str
    """The function or constant that deals with it, below `stoker`."""


QUIRKS = (
    Quirk(
        CURRENT,
        "A limit of 0 tokens, which only fills the cache, still writes one.",
        "engine.quirks.without_text",
    ),
    Quirk(
        CURRENT,
        "A whole reply repeats the assistant's message that it continues; a stream does not.",
        "engine.quirks.without_echo",
    ),
    Quirk(
        EMBEDDED,
        "An unstreamed request goes on after its caller has left, while others are served.",
        "engine.quirks.as_stream",
    ),
    Quirk(
        CURRENT,
        "`logprobs` is refused in a stream with tools, while `n_probs` works.",
        "engine.quirks.with_native_logprobs",
    ),
    Quirk(
        CURRENT,
        "To an empty prompt, `tokens_cached` tells what another caller left in the slot.",
        "engine.quirks.hide_stale_cache",
    ),
    Quirk(
        CURRENT,
        "Many faults of the caller get the status 500, which clients retry.",
        "engine.quirks.CALLER_FAULT",
    ),
    Quirk(
        ANY,
        "A batch that finds no room is halved, and fails if that splits a speculative draft.",
        "engine.quirks.CACHE_FULL",
    ),
    Quirk(
        ANY,
        "An input that is too long to embed or rank is refused in words only.",
        "engine.quirks.INPUT_TOO_LONG",
    ),
    Quirk(
        CURRENT,
        "With `top_logprobs` of 0, the chosen token's probability is left out too.",
        "inference.rendering._chat_body",
    ),
    Quirk(
        ANY,
        "A chat's stream has no probabilities for the tokens that add no text.",
        "inference.rendering.JinjaRenderer._relay",
    ),
    Quirk(
        ANY,
        "A native stream omits the ids of tokens that hold part of a character.",
        "inference.completion._reply",
    ),
    Quirk(
        CURRENT,
        "A `schema` beside the `type` of a `response_format` is not read.",
        "inference.schemas._for_chat_route",
    ),
    Quirk(
        EMBEDDED,
        "llguidance drops a schema that it cannot compile in silence, and allows more keys.",
        "inference.schemas.rewriting.for_llguidance",
    ),
    Quirk(
        EMBEDDED,
        "llguidance drops a schema midway if the tokenizer puts a space before a text.",
        "inference.schemas.native_fields",
    ),
    Quirk(
        EMBEDDED,
        "`ignore_eos` with a grammar fails with the status 500.",
        "server.fields.Fields.accept",
    ),
    Quirk(
        ANY,
        "Some valid schemas fail, and of keywords that combine or refer only one is read.",
        "inference.schemas.rewriting.Rewriter",
    ),
    Quirk(
        ANY,
        "A `tool_choice` of `required` lets the model write prose until its tokens run out.",
        "inference.tools.as_forced_call",
    ),
    Quirk(
        EMBEDDED,
        "A tool's `defer_loading` is dropped, and a `tool_reference` is refused.",
        "inference.jinja.without_references",
    ),
    Quirk(
        ANY,
        "There is one grammar, so tools and a format cannot both be enforced.",
        "inference.tools.call_or_format",
    ),
    Quirk(
        EMBEDDED,
        "An empty stop word is found before the first token, so nothing is written.",
        "inference.sampling.bounded",
    ),
    Quirk(
        ANY,
        "Several choices for a prompt of no tokens wait for ever, and hold their slots.",
        "inference.sampling.check_choices",
    ),
    Quirk(
        ANY,
        "/infill keeps one batch of the prefix and the suffix, whatever the context holds.",
        "inference.completion._InfillRenderer",
    ),
    Quirk(
        ANY,
        "Every picture is unpacked before the prompt is measured against the context.",
        "inference.media.require_media_room",
    ),
    Quirk(
        ANY,
        "WebP is not read, and neither is a picture's EXIF orientation.",
        "inference.media.for_engine",
    ),
    Quirk(
        "Older builds, which answer 404 on /v1/chat/completions/input_tokens",
        "No route counts a chat's tokens with its media, so an image's are estimated.",
        "inference.media.count_media",
    ),
)

CALLER_FAULT = re.compile(
    r"Jinja Exception|Failed to load image|base64|Invalid ur[il]|Failed to parse (messages|tools)"
    r"|Failed to parse tool call arguments|requires --jinja|json\.exception|Cannot use both"
    r"|Cannot specify grammar|JSON schema conversion|must be a string|invalid tokens?"
    r"|_M_range_check|Unknown reasoning format",
    re.IGNORECASE,
)
CACHE_FULL = re.compile("Context size has been exceeded|speculative batch index")
INPUT_TOO_LONG = re.compile(
    "too large to process|larger than the max context|exceeds the available"
)


def as_stream(body: Json) -> Json:
    """Returns the request for a stream that holds all that the whole reply to `body` would."""
    options = {"include_usage": True}
    return body | {"stream": True, "stream_options": options, "return_progress": False}


def with_native_logprobs(body: Json) -> Json:
    if not body.get("logprobs"):
        return body
    rest = {name: value for name, value in body.items() if name not in ("logprobs", "top_logprobs")}
    return rest | {"n_probs": body["top_logprobs"]}


def without_text(chunk: Chunk) -> Chunk:
    choices = chunk.raw.get("choices", [chunk.raw])
    for holder in (choice.get("delta", choice) for choice in choices):
        holder.update({k: "" for k in ("content", "reasoning_content", "text") if holder.get(k)})
    return Chunk.of(chunk.raw)


def without_echo(reply: Json, body: Json) -> Json:
    last = body["messages"][-1]
    begun = last.get("content")
    if last.get("role") == "assistant" and isinstance(begun, str) and not body.get("echo"):
        for message in (choice["message"] for choice in reply["choices"]):
            message["content"] = (message.get("content") or "").removeprefix(begun)
    return reply


def hide_stale_cache(reply: Json) -> None:
    native = reply.get("__verbose", reply)
    if "tokens_cached" in native and not native.get("tokens_evaluated"):
        native["tokens_cached"] = 0
