"""Models that have a header and no real weights, and their plans."""

import functools
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValueType, GGUFWriter

from fuzz.target import scratch
from stoker.engine.info import Device, Engine
from stoker.gguf.header import ModelFacts
from stoker.launch.config import Source
from stoker.launch.flags import read_flags
from stoker.launch.plan import GpuMemory, LaunchFacts, Machine
from stoker.launch.planner import plan_launch
from stoker.launch.preset.keys import Preset
from stoker.launch.sources import from_preset
from stoker.models.model import Model
from stoker.units import GIB, MIB

LLAMA = {
    "block_count": 2,
    "context_length": 4096,
    "embedding_length": 256,
    "feed_forward_length": 384,
    "attention.head_count": 4,
}
_TENSORS = ("token_embd", "blk.0.attn_q", "blk.1.ffn_up_exps", "blk.1.nextn.enorm")


def gguf_file(architecture: str, hparams: Mapping[str, Any], others: Mapping[str, Any]) -> bytes:
    path = scratch("written.gguf", b"")
    writer = GGUFWriter(path, architecture)
    for key, value in {**{f"{architecture}.{k}": v for k, v in hparams.items()}, **others}.items():
        is_wide = type(value) is int and value >= 2**31
        kind = GGUFValueType.UINT64 if is_wide else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name in _TENSORS:
        writer.add_tensor(f"{name}.weight", np.zeros((2, 4), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


def model_at(path: Path) -> Model:
    return Model("m", (path,), None, "file", "m", 0, 0)


@functools.cache
def stub_engine() -> Engine:
    """Returns an engine that has the embedded engine's flags."""
    usage = subprocess.check_output([sys.executable, "-m", "stoker.engine.embedded", "--help"])
    command = (sys.executable, "-I", "-S", str(Path(__file__).with_name("stub_engine.py")))
    return Engine("stub", "added", command, "stub", 0, "", ("CPU",), ("AVX2",), (), usage.decode())


def check_plan(header: ModelFacts, preset: Preset, gpus: int) -> None:
    """Plans for a machine that is not here, and so opens nothing that the preset names."""
    engine, size = stub_engine(), 8 * GIB
    cards = tuple(GpuMemory(f"CUDA{number}", size, size) for number in range(gpus))
    devices = tuple(Device(card.id, "", size // MIB, size // MIB) for card in cards)
    machine = Machine(4, size, size, cards, devices=devices)
    config = from_preset(preset, Source.PRESET, read_flags(engine.help))
    launch = plan_launch(config, LaunchFacts(model_at(Path("m")), header, engine, machine))
    assert launch.slots > 0
    assert all(device.use.total >= 0 for device in launch.devices)
    assert all(isinstance(word, str) for word in launch.command)
