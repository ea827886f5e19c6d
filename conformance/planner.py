"""`python -m conformance.planner FILE`: one line of `{"args", "env"}` for each recorded case.

The file is shaped like the parity data of Loki (MIT, https://github.com/R0m1k3/Loki). Only a
case's `m`, `c`, `h` and `e` are read, which pick its machine, preset, help text and variables.
"""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stoker.engine.info import Device
from stoker.errors import InputError
from stoker.files import read_text
from stoker.gguf.header import ModelFacts
from stoker.launch.config import Source, by_precedence, config_of
from stoker.launch.flags import (
    NO_FLAGS,
    OWN_FLAGS,
    parse_variables,
    parse_words,
    split_words,
    words_of,
)
from stoker.launch.plan import LOAD_SWITCHES, as_option
from stoker.launch.preset import rules
from stoker.launch.preset.inputs import DraftFile, Listener, PresetFacts
from stoker.launch.preset.keys import from_keys
from stoker.launch.sources import from_flags, grammar, read_option

Record = Mapping[str, Any]

BINARY = "/app/llama-server"
# The recorded help texts are excerpts, so flags are read by stoker's own table alone.
_GRAMMAR = grammar(NO_FLAGS)
_LOAD_MODE = ("--load-mode", "-lm")
_HPARAMS = {
    "BlockCount": "block_count",
    "ContextLength": "context_length",
    "ExpertCount": "expert_count",
    "EmbeddingLength": "embedding_length",
    "HeadCount": "attention.head_count",
    "KeyLen": "attention.key_length",
    "ValLen": "attention.value_length",
    "FullAttnInterval": "full_attention_interval",
}
_SSM_HPARAMS = {
    "SSMConv": "ssm.conv_kernel",
    "SSMInner": "ssm.inner_size",
    "SSMState": "ssm.state_size",
    "SSMGroups": "ssm.group_count",
}
_MACHINE_FIELDS = {
    "ModelBytes": "model_bytes",
    "MMProj": "projector",
    "EngineBuild": "engine_build",
    "RAMMiB": "ram_mib",
    "RAMAvailMiB": "ram_free_mib",
    "UnifiedMem": "has_unified_memory",
    "GPUs": "gpus",
    "VRAMMiB": "vram_mib",
    "SpecAutoBlocked": "speculation_failure",
}
_DRAFT_FIELDS = {"Draft": "path", "DraftErr": "error", "DraftIsModel": "is_main_model"}


def _renamed(record: Record, names: Mapping[str, str]) -> dict[str, Any]:
    return {ours: record[theirs] for theirs, ours in names.items() if record.get(theirs)}


def read_header(record: Record | None) -> ModelFacts | None:
    if record is None:
        return None
    hparams = _renamed(record, _HPARAMS)
    by_layer = tuple(record.get("HeadCountKVLayers") or ())
    hparams["attention.head_count_kv"] = by_layer or record.get("HeadCountKV", 0)
    if record.get("Hybrid"):
        hparams |= {ours: record.get(theirs, 0) for theirs, ours in _SSM_HPARAMS.items()}
    tensors = {"blk.0.nextn.eh_proj.weight": 0} if record.get("HasNextNTensor") else {}
    return ModelFacts(record.get("Arch", ""), "generation", 0, 0, "", None, hparams, tensors)


def read_facts(document: Record, case: Record) -> PresetFacts:
    machine, preset = document["machines"][case["m"]], document["presets"][case["c"]] or {}
    # A case does not record its user variables: this is how the generator picked them.
    user_variables = document["user_envs"][1 if (case["m"] + case["c"]) % 3 == 1 else 0]
    return PresetFacts(
        model=machine["Model"],
        header=read_header(machine.get("GGUF")),
        draft=DraftFile(
            header=read_header(machine.get("DraftGGUF")), **_renamed(machine, _DRAFT_FIELDS)
        ),
        help=document["helps"][case["h"]],
        variables={
            "CUDA_SCALE_LAUNCH_QUEUES": machine.get("LaunchQueues") or "",
            **(user_variables or {}),
        },
        devices=tuple(
            Device(card["ID"], "", card["TotalMiB"], 0) for card in machine.get("SplitDevs") or ()
        ),
        threads=(machine.get("CPU") or {}).get("N", 0),
        listener=Listener(
            preset.get("HOST", "").strip() or "0.0.0.0",
            preset.get("PORT", "").strip() or "8080",
            machine.get("APIKey") or "",
            machine.get("SlotDir") or "",
        ),
        is_external=preset.get("EXTERNAL", "").strip() == "1",
        **_renamed(machine, _MACHINE_FIELDS),
    )


def run_rules(preset: Record, variables: Mapping[str, str], facts: PresetFacts) -> rules.Outcome:
    """Reads a preset and variables as `stoker serve` does, and runs every rule on them."""
    extra = parse_words(split_words(preset.get("EXTRA_ARGS", "")), _GRAMMAR)
    inherited = parse_variables(variables, _GRAMMAR)
    sources = (
        from_flags(inherited, Source.VARIABLE, NO_FLAGS),
        from_keys(preset, Source.PRESET),
        from_flags(extra, Source.EXTRA_ARGS, NO_FLAGS),
        # stoker keeps these from the engine, but Loki does not.
        config_of(
            read_option(o, Source.EXTRA_ARGS, NO_FLAGS) for o in extra if o.flag in OWN_FLAGS
        ),
    )
    config = by_precedence(choice for source in sources for choice in source.choices)
    return rules.run(rules.RULES, rules.inputs_for(config, facts))


def extra_words(words: Sequence[str], has_load_mode: bool) -> list[str]:
    """Returns EXTRA_ARGS as Loki passes it: as written, but for the load mode's spelling."""
    kept: list[str] = []
    foreign: list[str] = []
    for previous, word in zip(["", *words], words, strict=False):
        is_mode = word.partition("=")[0] in _LOAD_MODE or previous in _LOAD_MODE
        is_foreign = word in ("--mlock", "--mmap", "--no-mmap") if has_load_mode else is_mode
        (foreign if is_foreign else kept).append(word)
    if not foreign or foreign[-1] in _LOAD_MODE:
        return kept
    mode = from_flags(parse_words(foreign, _GRAMMAR), Source.FLAG, NO_FLAGS).load_mode
    if not has_load_mode:
        switches = () if mode == "dio" else LOAD_SWITCHES.get(mode, ())
        return [*kept, *(switch for switch in switches if switch not in kept)]
    is_given = any(word.partition("=")[0] in _LOAD_MODE for word in kept)
    return kept if is_given else [*kept, "--load-mode", mode]


def launches(document: Record) -> Iterator[tuple[list[str], rules.Outcome]]:
    for case in document["cases"]:
        preset, facts = document["presets"][case["c"]] or {}, read_facts(document, case)
        outcome = run_rules(preset, document["arg_envs"][case["e"]] or {}, facts)
        extra = extra_words(split_words(preset.get("EXTRA_ARGS", "")), "--load-mode" in facts.help)
        yield [BINARY, *words_of(map(as_option, outcome.choices)), *extra], outcome


def main(arguments: list[str]) -> int:
    if len(arguments) != 1:
        print("Usage: python -m conformance.planner FILE", file=sys.stderr)
        return 2
    try:
        results = list(launches(json.loads(read_text(Path(arguments[0])))))
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        print(f"Error: {arguments[0]} is not a file of planner cases: {error!r}.", file=sys.stderr)
        return 2
    for words, outcome in results:
        print(json.dumps({"args": words, "env": outcome.env}))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
