"""What sentence-transformers does to a text before the model reads it, and to its vector after."""

import json
from pathlib import Path

import msgspec

from stoker.convert.documents import read_optional_json, unsupported
from stoker.convert.pooling import leaves_prompt_out
from stoker.convert.tensors import Blueprint
from stoker.errors import InputError

MODEL_SETTINGS = "config_sentence_transformers.json"
INPUT_SETTINGS = "sentence_bert_config.json"
_MOST_PROMPTS_SHOWN = 4


class _ModelSettings(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _InputSettings(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool | None = None


def embedder_notes(folder: Path, model: Blueprint) -> list[str]:
    """Names what a caller must ask for, and raises if the same text would get another vector."""
    settings = read_optional_json(folder / MODEL_SETTINGS, _ModelSettings)
    inputs = read_optional_json(folder / INPUT_SETTINGS, _InputSettings)
    prompts = {name: text for name, text in (settings.prompts or {}).items() if text}
    if prompts and leaves_prompt_out(folder):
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


def _quoted(text: str) -> str:
    return json.dumps(text[:400], ensure_ascii=False)
