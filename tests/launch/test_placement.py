"""On recorded and invented facts: none of this has run on a GPU."""

import sys
from dataclasses import replace

import pytest

from stoker.engine.info import Device
from stoker.errors import DoesNotFitError
from stoker.hardware import Gpu
from stoker.launch.config import ModelConfig
from stoker.launch.plan import GpuMemory, Machine
from stoker.launch.survey import gpu_memory_of, survey
from stoker.settings import load_settings
from stoker.units import GIB, MIB
from tests.support.planning import (
    DENSE_8B,
    DENSE_32B,
    MOE_35B,
    PROJECTOR,
    RTX_3060_LAPTOP,
    RTX_5090,
    Planner,
    card,
    codes,
    computer,
    model,
    use_of,
)

LAPTOP = computer(64044 / 1024, RTX_3060_LAPTOP)
UNEQUAL = computer(64, card(16), card(8, 1))


def test_a_laptop_card_keeps_every_layer_of_a_large_moe_and_gives_up_experts(plan):
    launch = plan(MOE_35B, LAPTOP)
    moved = int(plan.value(launch, "--n-cpu-moe"))
    assert (plan.value(launch, "-ngl"), plan.value(launch, "--fit")) == ("41", "off")
    assert 34 <= moved < 40
    assert launch.padded_context == 32768
    assert use_of(launch, "RAM").kv == 0
    assert codes(launch)["partial-offload"].severity == "warning"
    with pytest.raises(DoesNotFitError, match="CUDA0"):
        plan(MOE_35B, LAPTOP, f"-c 32768 -np 4 -kvu -ub 512 -ngl 41 -ncmoe {moved - 1}")


def test_layers_leave_only_when_no_expert_is_left(plan):
    launch = plan(MOE_35B, computer(64, card(2.5)))
    assert plan.value(launch, "--n-cpu-moe") == "40"
    assert 0 < int(plan.value(launch, "-ngl")) < 41


def test_buffers_are_those_of_a_real_cuda_log(plan):
    """Gemma 2 9B on an RTX 5090. Its embeddings are tied, so both devices hold them."""
    hparams = {
        "block_count": 42,
        "context_length": 8192,
        "embedding_length": 3584,
        "feed_forward_length": 14336,
        "attention.head_count": 16,
        "attention.head_count_kv": 8,
        "attention.key_length": 256,
        "attention.value_length": 256,
    }
    gemma = model("gemma2", hparams, 256000, {"attn_q": 4467.44 / 42}, {"token_embd": 717.77})
    # That engine reserved logits for a whole micro-batch, and lacked this flag.
    older = Planner(replace(plan.engine, help=plan.engine.help.replace("--kv-unified-per", "--x")))
    launch = older(gemma, computer(64, RTX_5090), "--swa-full")
    gpu = use_of(launch, "CUDA0")
    sizes = [
        size / MIB for size in (gpu.weights, gpu.kv, gpu.compute, use_of(launch, "RAM").weights)
    ]
    assert sizes == pytest.approx([5185.21, 2688, 507, 717.77], abs=0.01)
    assert not launch.notes


def test_a_shorter_context_is_preferred_to_a_dense_model_on_the_cpu(plan):
    launch = plan(DENSE_8B, computer(32, card(6.5)))
    assert plan.value(launch, "-ngl") == "33"
    assert 4096 <= launch.padded_context < 16384
    assert set(codes(launch)) == {"context-below-trained"}


def test_unequal_cards_are_split_by_their_room(plan):
    launch = plan(DENSE_32B, UNEQUAL)
    first, second = map(int, plan.value(launch, "-ts").split(","))
    assert first + second == int(plan.value(launch, "-ngl")) == 65
    assert 1.8 < first / second < 2.8
    assert use_of(launch, "CUDA0").kv == first * launch.use.kv // 64


def test_with_experts_on_the_cpu_both_cards_are_still_filled(plan):
    launch = plan(MOE_35B, computer(64, card(8), card(12, 1)))
    assert plan.value(launch, "-ngl") == "41"
    assert all(0 <= d.capacity - d.use.total < 1.1 * GIB for d in launch.devices[1:])


def test_a_model_that_fits_the_larger_card_stays_off_the_smaller(plan):
    launch = plan(DENSE_8B, computer(64, card(8), card(24, 1)), "-c 16384")
    assert plan.value(launch, "--device") == "CUDA1"
    assert use_of(launch, "CUDA0").total == 0


def test_the_users_split_layers_and_overrides_are_what_is_counted(plan):
    launch = plan(DENSE_8B, UNEQUAL, "-c 4096 -ngl 10 -ts 1,1 -ot blk.31.ffn=CPU")
    layer = 117 * MIB
    assert use_of(launch, "CUDA0").weights == 5 * layer
    expected = 4 * layer - 94.5 * MIB + DENSE_8B.tensors["output.weight"]
    assert use_of(launch, "CUDA1").weights == expected
    assert "The settings ask for that" in codes(launch)["partial-offload"].text


def test_all_layers_that_do_not_fit_are_refused_with_a_way_out(plan):
    with pytest.raises(DoesNotFitError, match=r"of CUDA0.*--gpu-layers auto"):
        plan(DENSE_32B, LAPTOP, "-ngl 99")


def test_a_full_card_is_a_warning(plan):
    launch = plan(DENSE_8B, computer(32, replace(RTX_5090, free=600 * MIB)))
    assert plan.value(launch, "--device") == "none"
    assert codes(launch)["cpu-fallback"].severity == "warning"


def test_unified_memory_is_counted_once(plan):
    mac = computer(32, GpuMemory("MTL0", 21 * GIB, 21 * GIB, shares_ram=True))
    launch = plan(DENSE_8B, mac)
    assert [device.name for device in launch.devices] == ["RAM"]
    assert launch.use.weights == sum(DENSE_8B.tensors.values())
    assert plan.value(launch, "-ngl") == "33"
    with pytest.raises(DoesNotFitError):
        plan(DENSE_32B, computer(16, GpuMemory("MTL0", 11 * GIB, 11 * GIB, shares_ram=True)))


def test_the_retry_takes_less_of_the_card(plan):
    first, second = (plan(MOE_35B, LAPTOP, "-c 8192", shrink=shrink) for shrink in (False, True))
    assert use_of(second, "CUDA0").total <= 0.8 * use_of(first, "CUDA0").total


def test_the_side_slot_doubles_an_automatic_context(plan):
    launch = plan(DENSE_8B, computer(64, card(24)), "", {"SIDE_SLOT": "on"})
    assert (launch.slots, launch.is_unified) == (2, False)
    short = plan(
        replace(DENSE_8B, context_length=8192), computer(64, card(24)), "", {"SIDE_SLOT": "on"}
    )
    assert short.padded_context == 2 * 8192
    assert "two slots" in codes(launch)["side-slot"].text


def test_free_memory_is_the_lower_of_the_engines_and_the_drivers_plus_what_stoker_holds():
    devices = [Device("CUDA0", "RTX 4090", 24000, 23000), Device("CUDA1", "RTX 3060", 12000, 5000)]
    gpus = [
        Gpu("nvidia", "RTX 3060", 12000 * MIB, 9000 * MIB),
        Gpu("nvidia", "RTX 4090", 24000 * MIB, 20000 * MIB),
    ]
    cards = gpu_memory_of(devices, gpus, {"CUDA1": 1000 * MIB})
    assert [c.free // MIB for c in cards] == [20000, 6000]


def test_an_integrated_gpu_is_left_out_beside_a_card(plan):
    devices = [
        Device("Vulkan0", "Intel(R) UHD Graphics", 48000, 48000),
        Device("Vulkan1", "NVIDIA RTX 3060", 12000, 12000),
    ]
    gpus = [
        Gpu("intel", "Intel GPU", integrated=True),
        Gpu("nvidia", "RTX 3060", 12 * GIB, 12 * GIB),
    ]
    launch = plan(DENSE_32B, computer(64, *gpu_memory_of(devices, gpus, {})))
    assert plan.value(launch, "--device") == "Vulkan1"


def _vulkan(*listed):
    return [Device(f"Vulkan{n}", name, mib, mib) for n, (name, mib) in enumerate(listed)]


RYZEN = "AMD Ryzen 9 7950X3D 16-Core Processor (RADV RAPHAEL_MENDOCINO)", 72540
RADEON = "AMD Radeon RX 6950 XT (RADV NAVI21)", 16368
GEFORCE = "NVIDIA GeForce RTX 5080", 16303
IN_RYZEN = Gpu("amd", "AMD GPU", 512 * MIB, integrated=True)
RADEON_CARD, GEFORCE_CARD = Gpu("amd", "AMD GPU", 16368 * MIB), Gpu("nvidia", "", 16303 * MIB)


@pytest.mark.parametrize(
    ("devices", "gpus", "used"),
    [
        (_vulkan(RYZEN, RADEON), [IN_RYZEN, RADEON_CARD], "Vulkan1"),
        (
            _vulkan(("AMD Radeon(TM) Graphics", 32000), ("AMD Radeon RX 7800 XT", 16368)),
            [Gpu("amd", "as on Windows", integrated=True), Gpu("amd", "as on Windows")],
            "Vulkan1",
        ),
        (
            _vulkan(("Intel(R) Graphics (RPL-S)", 48000), ("Intel(R) Arc(tm) A770 (DG2)", 16288)),
            [Gpu("intel", "Intel GPU", integrated=True), Gpu("intel", "Intel GPU")],
            "Vulkan1",
        ),
        (
            _vulkan(("AMD Radeon 780M (RADV PHOENIX)", 34000), GEFORCE),
            [Gpu("amd", "with RAM set aside", 4 * GIB), GEFORCE_CARD],
            "Vulkan1",
        ),
        (
            [Device(f"ROCm{n}", "AMD Radeon Graphics", m, m) for n, m in enumerate((16304, 31000))],
            [IN_RYZEN, RADEON_CARD],
            "ROCm0",
        ),
        (
            [Device("CUDA0", *GEFORCE, 16000), *_vulkan(RYZEN, GEFORCE)],
            [IN_RYZEN, GEFORCE_CARD],
            "CUDA0",
        ),
        (
            [Device("CUDA0", *GEFORCE, 16000), *_vulkan(RADEON, GEFORCE)],
            [RADEON_CARD, GEFORCE_CARD],
            "CUDA0,Vulkan0",
        ),
    ],
)
def test_each_real_card_counts_once_and_no_integrated_gpu_beside_it(plan, devices, gpus, used):
    launch = plan(DENSE_32B, computer(64, *gpu_memory_of(devices, gpus, {})))
    assert plan.value(launch, "--device") == used


@pytest.mark.parametrize(
    ("device", "gpu", "shares_ram"),
    [
        (Device("MTL0", "Apple M3", 21000, 21000), Gpu("apple", "Apple M3", 32 * GIB), True),
        (Device("CUDA0", "NVIDIA GB10", 122000, 9000), Gpu("nvidia", "GB10", 0, 0, (12, 1)), True),
        (*_vulkan(RYZEN), IN_RYZEN, True),
        (*_vulkan(("Radeon 8060S", 80000)), Gpu("amd", "", GIB, shares_ram=True), True),
        (*_vulkan(("Radeon 8060S (RADV GFX1151)", 114000)), Gpu("amd", "", 96 * GIB), False),
    ],
)
def test_an_integrated_gpu_alone_is_used(device, gpu, shares_ram):
    (only,) = gpu_memory_of([device], [gpu], {})
    assert (only.is_spare, only.shares_ram) == (False, shares_ram)


def test_the_note_on_more_context_says_what_stays_on_the_gpu(plan):
    machine = computer(64, card(12))
    model_128k = replace(DENSE_8B, context_length=131072)
    text = codes(plan(model_128k, machine))["context-below-trained"].text
    free = int(text.partition("--ctx-size ")[2].split()[0])
    assert "Up to 131072 fits by moving weights to the CPU" in text
    assert "partial-offload" not in codes(plan(model_128k, machine, f"-c {free}"))
    assert "partial-offload" in codes(plan(model_128k, machine, f"-c {free + 256}"))


def test_logits_are_reserved_for_each_slots_draft(plan):
    wide = replace(DENSE_8B, vocabulary=4_000_000)  # Its logits outweigh all other buffers.
    for line, rows in (("", 4 * 16), ("-np 1", 16), ("--spec-type ngram-mod", 4 * 65)):
        launch = plan(wide, computer(64, card(24)), f"-c 2048 {line}")
        assert use_of(launch, "CUDA0").compute == 4 * (4_000_000 + 4096) * rows


def test_the_projector_leaves_the_gpu_before_layers_do(plan):
    roomy, tight = (plan(DENSE_8B, computer(64, card(n)), projector=PROJECTOR) for n in (12, 6))
    assert roomy.config.projector_on_gpu and use_of(roomy, "CUDA0").projector
    assert (tight.config.gpu_layers, tight.config.projector_on_gpu) == (33, False)
    assert "the projector" in codes(tight)["partial-offload"].text
    insisting = plan(DENSE_8B, computer(64, card(6)), "--mmproj-offload", projector=PROJECTOR)
    assert insisting.config.gpu_layers < 33


def test_a_model_that_just_misses_the_gpu_keeps_a_small_context(plan):
    near, far = (plan(DENSE_32B, computer(64, card(gib))) for gib in (19.3, 8))
    assert 61 <= near.config.gpu_layers < 65
    assert near.padded_context < 6144 < far.padded_context


def test_ollamas_name_for_an_architecture_is_planned_as_llama_cpps(plan):
    hparams = {**DENSE_8B.hparams, "attention.sliding_window": 128}
    theirs, ours = (
        plan(replace(DENSE_8B, architecture=name, hparams=hparams), computer(16))
        for name in ("gptoss", "gpt-oss")
    )
    assert (theirs.devices, theirs.notes) == (ours.devices, ours.notes)


GPT_OSS_20B = model(
    "gpt-oss",
    {
        "block_count": 24,
        "context_length": 131072,
        "embedding_length": 2880,
        "expert_count": 32,
        "expert_used_count": 4,
        "expert_feed_forward_length": 2880,
        "attention.head_count": 64,
        "attention.head_count_kv": 8,
        "attention.key_length": 64,
        "attention.value_length": 64,
        "attention.sliding_window": 128,
    },
    201088,
    {"attn_q": 28, "ffn_up_exps": 135, "ffn_gate_exps": 135, "ffn_down_exps": 135},
    {"token_embd": 587, "output": 587},
)


@pytest.mark.parametrize("limit_mib", [12288, 13640])  # By the version of macOS.
def test_a_mac_loads_what_fits_metals_limit_and_warns_of_the_pressure(plan, limit_mib):
    metal = GpuMemory("MTL0", limit_mib * MIB, limit_mib * MIB, shares_ram=True)
    mac = Machine(8, 18 * GIB, 12 * GIB, (metal,))
    launch = plan(GPT_OSS_20B, mac)
    assert launch.padded_context >= 8192
    assert {c for c, n in codes(launch).items() if n.severity == "warning"} == {"memory-pressure"}
    assert "memory-pressure" not in codes(plan(DENSE_8B, mac))
    assert plan(DENSE_8B, mac, "-c 2048").devices[0].capacity < mac.ram_free
    for header, machine in ((DENSE_32B, mac), (GPT_OSS_20B, replace(mac, ram_limit=8 * GIB))):
        with pytest.raises(DoesNotFitError):
            plan(header, machine)


def test_the_engine_lists_its_gpus_without_stokers_key(plan, monkeypatch):
    monkeypatch.setenv("STOKER_API_KEY", "secret")
    script = "import os; print(f\"  CUDA0: key {os.getenv('STOKER_API_KEY')} (8 MiB, 8 MiB free)\")"
    engine = replace(
        plan.engine, command=(sys.executable, "-c", script), devices=(Device("CUDA0", "", 8, 8),)
    )
    (device,) = survey(engine, ModelConfig(), load_settings()).devices
    assert device.name == "key None"
