"""Models and machines that are not here, as the facts that a plan is made from."""

from dataclasses import replace
from pathlib import Path

from stoker.engine.info import Device, Kernels
from stoker.gguf.header import ModelFacts
from stoker.launch.config import Source, by_precedence
from stoker.launch.flags import read_flags
from stoker.launch.plan import GpuMemory, LaunchFacts, Machine
from stoker.launch.planner import plan_launch
from stoker.launch.preset.inputs import DraftFile
from stoker.launch.sources import from_flags, from_preset, parse_command_line
from stoker.models.model import Model
from stoker.units import GIB, MIB

# As the engines of public logs listed them.
RTX_3060_LAPTOP = GpuMemory("CUDA0", 5806 * MIB, 5674 * MIB)
RTX_5090 = GpuMemory("CUDA0", 32607 * MIB, 31603 * MIB)


def card(gib, index=0):
    return GpuMemory(f"CUDA{index}", int(gib * GIB), int(gib * GIB))


def computer(ram_gib, *cards):
    return Machine(8, int(ram_gib * GIB), int(ram_gib * GIB), cards)


def model(architecture, hparams, vocabulary, block_mib, outer_mib, kind="generation"):
    """Sizes are MiB by tensor, for each block and outside the blocks."""
    sizes = {
        f"blk.{index}.{name}": size
        for index in range(hparams["block_count"])
        for name, size in block_mib.items()
    }
    tensors = {f"{name}.weight": int(size * MIB) for name, size in (sizes | outer_mib).items()}
    types = dict.fromkeys(tensors, "Q4_K")
    trained = hparams["context_length"]
    return ModelFacts(
        architecture, kind, trained, 0, "Q4_K_M", None, hparams, tensors, types, vocabulary
    )


def _llama(layers, width, hidden, heads):
    return {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": 8,
    }


DENSE_8B = model(
    "llama",
    _llama(32, 4096, 14336, 32),
    128256,
    {"attn_q": 22.5, "ffn_up": 94.5},
    {"token_embd": 281.81, "output": 411.99},
)
DENSE_32B = model(
    "qwen3",
    _llama(64, 5120, 25600, 64) | {"attention.key_length": 128, "attention.value_length": 128},
    151936,
    {"attn_q": 52, "ffn_up": 226},
    {"token_embd": 417, "output": 609},
)
# Shaped as Qwen3.6-35B-A3B: 21 GiB, nine tenths of it experts, three layers in four recurrent.
MOE_35B = model(
    "qwen35moe",
    {
        "block_count": 40,
        "context_length": 262144,
        "embedding_length": 2048,
        "expert_count": 256,
        "expert_used_count": 8,
        "expert_feed_forward_length": 512,
        "attention.head_count": 16,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.inner_size": 4096,
    },
    248320,
    {"attn_qkv": 38, "ffn_up_exps": 150, "ffn_gate_exps": 150, "ffn_down_exps": 176},
    {"token_embd": 515, "output": 398},
)


PROJECTOR = replace(
    DENSE_8B, architecture="clip", hparams={}, tensors={"v.blk.0.weight": 900 * MIB}
)


def launch_facts(
    engine, header, machine, kernels="stock", simd=("AVX2",), projector=None, draft=None
):
    files = Model("test", (Path("/models/test.gguf"),), None, "file", "test", 0, 0)
    cuda = [c for c in machine.gpus if c.id.startswith("CUDA")]
    devices = tuple(Device(c.id, "", c.total // MIB, c.free // MIB) for c in cuda)
    engine = replace(engine, simd=simd, kernels=Kernels(kernels))
    return LaunchFacts(
        files, header, engine, replace(machine, devices=devices), projector, DraftFile(header=draft)
    )


def config_for(engine, line="", preset=None, environ=None):
    flags = read_flags(engine.help)
    inherited, given = parse_command_line(line.split(), environ or {}, flags)
    sources = (
        from_flags(inherited, Source.VARIABLE, flags),
        from_preset(preset or {}, Source.PRESET, flags),
        from_flags(given, Source.FLAG, flags),
    )
    return by_precedence(choice for source in sources for choice in source.choices)


class Planner:
    """Plans with a real engine's help."""

    def __init__(self, engine):
        self.engine = engine

    def __call__(self, header, machine, line="", preset=None, environ=None, shrink=False, **more):
        facts = launch_facts(self.engine, header, machine, **more)
        return plan_launch(config_for(self.engine, line, preset, environ), facts, shrink=shrink)

    def option(self, launch, flag):
        spellings = read_flags(self.engine.help).spellings(flag)
        return next((o for o in reversed(launch.options) if o.flag in spellings), None)

    def value(self, launch, flag):
        option = self.option(launch, flag)
        return option and " ".join(option.values)


def flags_of(launch):
    return launch.command[len(launch.engine.command) :]


def codes(launch):
    return {note.code: note for note in launch.notes}


def use_of(launch, name):
    return next(device.use for device in launch.devices if device.name == name)
