"""What a set of options means for memory."""

import math
import re
from dataclasses import replace

from stoker.errors import InputError
from stoker.facts.memory import RAM
from stoker.facts.units import MIB
from stoker.plan.choices import Choices
from stoker.plan.memory.caches import Context
from stoker.plan.memory.estimate import Load
from stoker.plan.memory.weights import Override

_DEFAULT_BATCH, _DEFAULT_UBATCH = 2048, 512
_DEFAULT_DRAFT_LENGTH = 3
_UNMAPPED_MODES = ("none", "mlock", "dio")
_DRAFTS_THAT_ROLL_BACK = ("draft-mtp", "draft-eagle3", "draft-dflash", "draft-dspark")


def embeds(choices: Choices) -> bool:
    return choices.is_on("--embedding") or choices.is_on("--reranking")


def read_load(choices: Choices, trained: int) -> Load:
    slots = max(choices.number("--parallel", 1), 1)
    tokens = choices.number("--ctx-size") or choices.number("--kv-unified-per-slot") * slots
    tokens = max(tokens or trained, 1)
    batch = choices.number("--batch-size", _DEFAULT_BATCH)
    drafts = choices.values("--spec-type")
    rollback = choices.number("--spec-draft-n-max", _DEFAULT_DRAFT_LENGTH)
    context = Context(
        tokens,
        slots,
        is_unified=choices.is_on("--kv-unified"),
        ubatch=min(choices.number("--ubatch-size", _DEFAULT_UBATCH), batch, tokens),
        key_type=choices.value("--cache-type-k", "f16"),
        value_type=choices.value("--cache-type-v", "f16"),
        flash_attention=choices.is_on("--flash-attn", "auto" in _hint(choices, "--flash-attn")),
        full_windows=choices.is_on("--swa-full"),
        rollback=max(rollback, 0) if set(drafts).intersection(_DRAFTS_THAT_ROLL_BACK) else 0,
    )
    draft_context = replace(
        context,
        key_type=choices.value("--cache-type-k-draft", "f16"),
        value_type=choices.value("--cache-type-v-draft", "f16"),
        rollback=0,
    )
    is_unmapped = choices.value("--load-mode") in _UNMAPPED_MODES
    return Load(
        context,
        embeds=embeds(choices),
        is_mapped=not is_unmapped and not _is_off(choices, "--no-mmap"),
        repacks=not _is_off(choices, "--no-repack"),
        cache_on_gpu=not _is_off(choices, "--no-kv-offload"),
        projector_on_gpu=not _is_off(choices, "--no-mmproj-offload"),
        drafts_with_mtp="draft-mtp" in drafts,
        draft_context=draft_context if choices.get("--model-draft") else None,
        draft_on_gpu=choices.value("--gpu-layers-draft") != "0"
        and choices.value("--device-draft") != "none",
        overrides=tuple(map(_override, choices.values("--override-tensor"))),
    )


def read_margins(choices: Choices) -> list[int]:
    return [int(margin * MIB) for margin in read_numbers(choices, "--fit-target")]


def read_numbers(choices: Choices, name: str) -> list[float]:
    """A list such as `3,1` or `3/1`."""
    text = choices.value(name)
    try:
        numbers = [float(item) for item in re.split("[,/]+", text) if item]
    except ValueError:
        numbers = [math.nan]
    if not all(0 <= number < 2**31 for number in numbers):
        raise InputError(f"{name} is {text!r}. Give a number for each GPU, separated by commas.")
    return numbers


def _hint(choices: Choices, name: str) -> str:
    flag = choices.flags.get(name)
    return flag.hint if flag else ""


def _is_off(choices: Choices, negation: str) -> bool:
    """Older engines have only the negation, as a switch of its own."""
    option, flag = choices.get(negation), choices.flags.get(negation)
    return bool(option and flag and option.flag in (flag.negations or flag.names))


def _override(text: str) -> Override:
    pattern, equals, buffer = text.partition("=")
    try:
        compiled = re.compile(pattern) if equals else None
    except (re.error, OverflowError, RecursionError):
        compiled = None
    if compiled is None:
        raise InputError(f"--override-tensor has {text!r}. Write REGEX=DEVICE, as in exps=CPU.")
    return compiled, RAM if buffer.startswith("CPU") or buffer.endswith("_Host") else buffer
