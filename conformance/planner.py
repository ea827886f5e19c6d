"""`python -m conformance.planner FILE`: one line of `{"args", "env"}` for each recorded case.

The file is shaped like the parity data of Loki (MIT, https://github.com/R0m1k3/Loki). Only a
case's `m`, `c`, `h` and `e` are read, which pick its machine, preset, help text and variables.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stoker.errors import InputError
from stoker.facts.engine import Device
from stoker.facts.launch import Plan
from stoker.facts.preset import Draft, PlannerFacts, Shape
from stoker.files import read_text
from stoker.plan.arguments import render
from stoker.plan.preset import plan

Record = Mapping[str, Any]

BINARY = "/app/llama-server"
_SHAPE_FIELDS = {
    "Arch": "architecture",
    "BlockCount": "block_count",
    "ContextLength": "context_length",
    "ExpertCount": "expert_count",
    "EmbeddingLength": "embedding_length",
    "HeadCount": "heads",
    "KeyLen": "key_length",
    "ValLen": "value_length",
    "HeadCountKV": "kv_heads",
    "Hybrid": "is_hybrid",
    "FullAttnInterval": "full_attention_interval",
    "SSMConv": "ssm_conv",
    "SSMInner": "ssm_inner",
    "SSMState": "ssm_state",
    "SSMGroups": "ssm_groups",
    "HasNextNTensor": "has_mtp_head",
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
    "APIKey": "api_key",
    "SlotDir": "slot_folder",
    "SpecAutoBlocked": "speculation_failure",
}
_DRAFT_FIELDS = {"Draft": "path", "DraftErr": "error", "DraftIsModel": "is_main_model"}


def _renamed(record: Record, names: Mapping[str, str]) -> dict[str, Any]:
    return {ours: record[theirs] for theirs, ours in names.items() if record.get(theirs)}


def read_shape(header: Record | None) -> Shape | None:
    if header is None:
        return None
    by_layer = tuple(header.get("HeadCountKVLayers") or ())
    return Shape(kv_heads_by_layer=by_layer, **_renamed(header, _SHAPE_FIELDS))


def read_facts(document: Record, case: Record) -> PlannerFacts:
    machine = document["machines"][case["m"]]
    # A case does not record its user variables: this is how the generator picked them.
    user_variables = document["user_envs"][1 if (case["m"] + case["c"]) % 3 == 1 else 0]
    return PlannerFacts(
        model=machine["Model"],
        shape=read_shape(machine.get("GGUF")),
        draft=Draft(shape=read_shape(machine.get("DraftGGUF")), **_renamed(machine, _DRAFT_FIELDS)),
        help=document["helps"][case["h"]],
        variables={
            "CUDA_SCALE_LAUNCH_QUEUES": machine.get("LaunchQueues") or "",
            **(user_variables or {}),
            **(document["arg_envs"][case["e"]] or {}),
        },
        devices=tuple(
            Device(card["ID"], "", card["TotalMiB"], 0) for card in machine.get("SplitDevs") or ()
        ),
        threads=(machine.get("CPU") or {}).get("N", 0),
        **_renamed(machine, _MACHINE_FIELDS),
    )


def plans(document: Record) -> Iterator[Plan]:
    for case in document["cases"]:
        yield plan(document["presets"][case["c"]] or {}, read_facts(document, case))


def main(arguments: list[str]) -> int:
    if len(arguments) != 1:
        print("Usage: python -m conformance.planner FILE", file=sys.stderr)
        return 2
    try:
        results = list(plans(json.loads(read_text(Path(arguments[0])))))
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        print(f"Error: {arguments[0]} is not a file of planner cases: {error!r}.", file=sys.stderr)
        return 2
    for result in results:
        print(json.dumps({"args": [BINARY, *render(result.options)], "env": result.env}))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
