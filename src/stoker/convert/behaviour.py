"""Reads the files that say how a checkpoint is meant to be used.

These are generation_config.json, sentence-transformers' settings, and the model card. What GGUF
cannot hold becomes a note to the user, or an error if it would change the model's results.
"""

import json
import re
from collections.abc import Iterator, Mapping
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any

import msgspec

from stoker.convert.config import TokenIds, Weight
from stoker.convert.files import inside, read_json, read_optional_json, unsupported
from stoker.convert.writer import GgufSpec, Metadata, prefixed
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

MODULES = "modules.json"

MODEL_SETTINGS = "config_sentence_transformers.json"
INPUT_SETTINGS = "sentence_bert_config.json"
_MOST_PROMPTS_SHOWN = 4

_CARD = "README.md"
_CARD_BYTES = 2**16
_NAME = re.compile(r"rerank", re.IGNORECASE)
_TASK = re.compile(r"^pipeline_tag:\W*text-ranking\b", re.MULTILINE)
_TITLE = re.compile(r"^# .*", re.MULTILINE)


class GenerationConfig(TokenIds):
    """The stop tokens and sampling defaults in generation_config.json."""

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


def generation_notes(folder: Path) -> list[str]:
    """Names the defaults that are left out, and raises for a rule that would be."""
    settings = read_optional_json(folder / GENERATION, dict[str, Any])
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


class Pooling(IntEnum):
    """llama.cpp's numbering."""

    MEAN = 1
    CLS = 2
    LAST = 3
    RANK = 4


_MODES = {
    "mean": Pooling.MEAN,
    "mean_tokens": Pooling.MEAN,
    "cls": Pooling.CLS,
    "cls_token": Pooling.CLS,
    "lasttoken": Pooling.LAST,
}


class _Module(msgspec.Struct):
    type: str
    path: str = ""


def declared_pooling(folder: Path) -> Pooling | None:
    """Returns the pooling that a sentence-transformers model declares, if it is one."""
    settings = _pooling_settings(folder)
    return None if settings is None else _mode(settings)


class _ModelSettings(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _InputSettings(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool | None = None


def embedder_notes(folder: Path, model: GgufSpec) -> list[str]:
    """Names what a caller must ask for, and raises if the same text would get another vector."""
    settings = read_optional_json(folder / MODEL_SETTINGS, _ModelSettings)
    inputs = read_optional_json(folder / INPUT_SETTINGS, _InputSettings)
    prompts = {name: text for name, text in (settings.prompts or {}).items() if text}
    if prompts and _leaves_prompt_out(folder):
        raise unsupported("an embedder that leaves its prompt out of the pooling")
    if default := prompts.get(settings.default_prompt_name or ""):
        raise InputError(
            f"stoker cannot convert a model that puts {_quoted(default)} before every text, since "
            f"GGUF has no place for that. Remove `default_prompt_name` from {MODEL_SETTINGS} in a "
            "copy of the folder and import that, then begin each input with those words."
        )
    if inputs.do_lower_case and not model.metadata.get("tokenizer.ggml.normalizer.lowercase"):
        raise unsupported("an embedder that lowercases text for a tokenizer that keeps case")
    notes = [
        f"Begin an input with {_quoted(text)} where sentence-transformers would be given the "
        f"prompt {_quoted(name)}."
        for name, text in list(prompts.items())[:_MOST_PROMPTS_SHOWN]
    ]
    if len(prompts) > _MOST_PROMPTS_SHOWN:
        notes.append(f"{MODEL_SETTINGS} has {len(prompts) - _MOST_PROMPTS_SHOWN} more prompts.")
    context = model.metadata[f"{model.architecture}.context_length"]
    if isinstance(context, int) and 0 < (cut := inputs.max_seq_length or 0) < context:
        notes.append(
            f"sentence-transformers drops what follows an input's first {cut} tokens. stoker reads "
            "it, so a longer input gets another result."
        )
    if settings.truncate_dim:
        notes.append(
            f"Ask for {settings.truncate_dim} `dimensions`, as sentence-transformers does."
        )
    return notes


def refuse_reranker(folder: Path, config: Mapping[str, Any]) -> None:
    """Raises for a decoder that is named as a reranker, since its config is a chat model's."""
    if sign := next(_reranker_signs(folder, config), None):
        raise InputError(
            f"stoker cannot convert a decoder that reranks, which {sign} says this is: it would "
            "become a chat model without its scores. Use a GGUF of it instead, such as `stoker "
            "pull hf.co/ggml-org/Qwen3-Reranker-0.6B-Q8_0-GGUF`. If it is a chat model, change "
            f"{sign}."
        )


def _pooling_settings(folder: Path) -> dict[str, Any] | None:
    listing = folder / MODULES
    if not listing.exists():
        return None
    settings = None
    for module in read_json(listing, list[_Module]):
        kind = module.type.rpartition(".")[2]
        if kind == "Pooling":
            settings = read_json(inside(listing, module.path) / "config.json", dict[str, Any])
        elif kind not in ("Transformer", "Normalize"):
            raise unsupported(f"a sentence-transformers model with a {kind[:40]!r} module")
    return settings


def _leaves_prompt_out(folder: Path) -> bool:
    """Returns whether a prompt's tokens are left out of the pooling, as the engine's never are."""
    settings = _pooling_settings(folder) or {}
    return settings.get("include_prompt") is False and _mode(settings) != Pooling.LAST


def _mode(settings: dict[str, Any]) -> Pooling:
    """Newer versions name the mode; older ones have a switch for each."""
    switches = [
        key.removeprefix("pooling_mode_")
        for key, on in settings.items()
        if key.startswith("pooling_mode_") and on
    ]
    mode = str(settings.get("pooling_mode") or " + ".join(switches))
    if mode not in _MODES:
        raise unsupported(f"the pooling {mode[:80]!r}")
    return _MODES[mode]


def _quoted(text: str) -> str:
    return json.dumps(text[:400], ensure_ascii=False)


def _reranker_signs(folder: Path, config: Mapping[str, Any]) -> Iterator[str]:
    # Hugging Face's cache has a model in models--ORG--NAME/snapshots/COMMIT.
    named = folder.parent.parent if folder.parent.name == "snapshots" else folder
    if _NAME.search(named.name):
        yield "its name"
    if _NAME.search(Path(str(config.get("_name_or_path"))).name):
        yield "`_name_or_path` in config.json"
    if (folder / _CARD).is_file():
        with (folder / _CARD).open("rb") as file:
            card = file.read(_CARD_BYTES).decode(errors="replace")
        title = _TITLE.search(card)
        if _TASK.search(card) or (title and _NAME.search(title[0])):
            yield f"its {_CARD}"
