"""generation_config.json: where a reply ends, and the author's sampling defaults."""

import json
from typing import Annotated, Any

import msgspec

from stoker.convert.config import TokenIds, Weight
from stoker.convert.documents import unsupported
from stoker.convert.tensors import Metadata, prefixed
from stoker.errors import InputError

GENERATION = "generation_config.json"

_Token = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
# Rules about what a reply may hold, for which GGUF has no place.
_RULES = (
    *("stop_strings", "sequence_bias", "begin_suppress_tokens", "force_words_ids"),
    "forced_bos_token_id",
)
# Defaults for which GGUF has no place, each with the value at which it does nothing.
_OTHER_DEFAULTS = {
    **dict.fromkeys(("typical_p", "num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "presence_penalty", "frequency_penalty"), 0),
    "max_new_tokens": None,
    "do_sample": True,
}


class Generation(TokenIds):
    temperature: Weight | None = None
    top_k: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = None
    top_p: Weight | None = None
    min_p: Weight | None = None
    repetition_penalty: Weight | None = None
    suppress_tokens: list[_Token] | None = None
    bad_words_ids: list[list[_Token]] | None = None

    def metadata(self) -> Metadata:
        values = {
            "temp": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "penalty_repeat": self.repetition_penalty,
        }
        words = self.bad_words_ids or []
        if any(len(word) > 1 for word in words):
            raise unsupported(f"a model whose {GENERATION} forbids words of several tokens")
        suppressed = sorted({*(self.suppress_tokens or ()), *(t for word in words for t in word)})
        tokens = prefixed("tokenizer.ggml", {"suppress_tokens": suppressed or None})
        return prefixed("general.sampling", values) | tokens


def generation_notes(settings: dict[str, Any]) -> list[str]:
    """Names the defaults that are left out, and raises for a rule that would be."""
    if rule := next((key for key in _RULES if settings.get(key) not in (None, [], {})), None):
        raise InputError(
            f"stoker cannot convert a model whose {GENERATION} has `{rule}`, since GGUF has no "
            "place for it. Remove it from a copy of the folder and import that, then send `stop` "
            "or `logit_bias` with each request."
        )
    left_out = [
        f"{key}={json.dumps(settings[key])[:40]}"
        for key, neutral in _OTHER_DEFAULTS.items()
        if settings.get(key) not in (None, neutral)
    ]
    note = "These defaults are not carried over, so set what you need in requests: {}."
    return [note.format(", ".join(left_out))] if left_out else []
