"""Converts safetensors checkpoints to GGUF, without torch and in bounded memory.

`conversion.convert` is the entry point. It reads the checkpoint (`config`, `files`, `tokenizer`,
`behaviour`), describes each output file as a `GgufSpec` (`architectures`), and writes it in chunks
(`quantize`).
"""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from stoker.convert import architectures, behaviour
from stoker.convert.config import parse_config
from stoker.convert.conversion import CONFIG, Converted, convert
from stoker.convert.files import INDEX, weight_files
from stoker.convert.quantize import QUANTIZATIONS
from stoker.convert.tokenizer import files

__all__ = ["QUANTIZATIONS", "Converted", "convert", "inspect_config", "wanted_files"]

_SMALL_FILES = (
    CONFIG,
    behaviour.GENERATION,
    INDEX,
    files.TOKENIZER,
    files.SETTINGS,
    files.SPECIAL_TOKENS,
    files.ADDED_TOKENS,
    files.SENTENCEPIECE,
    files.WORD_LIST,
    files.TEMPLATE,
    files.TEMPLATE_JSON,
    f"{files.MORE_TEMPLATES}/*.jinja",
    behaviour.MODULES,
    behaviour.MODEL_SETTINGS,
    behaviour.INPUT_SETTINGS,
    "[0-9]_Pooling/config.json",
    architectures.PREPROCESSOR,
    architectures.PROCESSOR,
)


def inspect_config(config: Mapping[str, Any]) -> None:
    """Raises if config.json alone shows that the model cannot be converted."""
    parse_config(config)


def wanted_files(names: Iterable[str]) -> list[str]:
    """Returns those of a repository's files that a conversion reads, the small ones first."""
    listed = sorted(names)
    small = [name for name in listed if any(fnmatchcase(name, known) for known in _SMALL_FILES)]
    return small + weight_files(listed)
