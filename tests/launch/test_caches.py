import json

import pytest

from stoker.launch.architectures import KNOWN, Hparams, describe_layers
from stoker.launch.memory import ContextParams, layer_sizes
from stoker.units import MIB
from tests.support import architectures


def heads(layers, kv_heads, key, value=None, **more):
    return {
        "block_count": layers,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": key,
        "attention.value_length": value or key,
    } | {name.replace("__", "."): number for name, number in more.items()}


QWEN_27B = heads(
    *(65, 4, 256),
    nextn_predict_layers=1,
    full_attention_interval=4,
    ssm__conv_kernel=4,
    ssm__state_size=128,
    ssm__group_count=16,
    ssm__inner_size=6144,
)
GLM = heads(79, 1, 576, 512, nextn_predict_layers=1, attention__key_length_mla=256)
GLM_INDEXED = GLM | {"attention.indexer.key_length": 128, "context_length": 2**20}
Q8 = {"key_type": "q8_0", "value_type": "q8_0"}


def mib(architecture, hparams, context):
    layers = describe_layers(Hparams(architecture, hparams))
    sizes = layer_sizes([layer for layer in layers if not layer.is_mtp], context)
    return [sum(size.kv for size in sizes) / MIB, sum(size.recurrent for size in sizes) / MIB]


@pytest.mark.parametrize(
    ("architecture", "hparams", "context", "kv", "recurrent"),
    [
        ("llama", heads(28, 8, 128), ContextParams(8192, 4, True), 896, 0),
        # An older file of an MLA model, which caches whole keys and values.
        ("deepseek2", heads(61, 128, 192, 128), ContextParams(16384), 78080, 0),
        (
            "gpt-oss",
            heads(24, 8, 64, attention__sliding_window=128),
            ContextParams(131072),
            3090,
            0,
        ),
        ("qwen35", QWEN_27B, ContextParams(131072, 4, True, **Q8), 4352, 598.5),
        ("glm-dsa", GLM, ContextParams(768000), 65812.5, 0),
        ("glm-dsa", GLM_INDEXED, ContextParams(768000), 65812.5 + 3937.5, 0),
    ],
)
def test_sizes_in_public_logs_of_large_models(architecture, hparams, context, kv, recurrent):
    assert mib(architecture, hparams, context) == [kv, recurrent]


@pytest.mark.parametrize(
    ("architecture", "layers", "window", "full", "sliding"),
    [
        ("gemma2", 42, 4096, 21, 21),
        ("gemma3", 62, 1024, 10, 52),
        ("gemma3n", 35, 512, 4, 16),
        ("cohere2", 32, 4096, 8, 24),
        ("exaone4", 30, 4096, 30, 0),
        ("phi3", 32, 2048, 32, 0),
        ("llama", 32, 4096, 32, 0),
    ],
)
def test_layers_slide_by_their_architectures_pattern(architecture, layers, window, full, sliding):
    hparams = heads(layers, 1, 256, attention__sliding_window=window)
    kib = full * 32768 + sliding * (window + 512)
    assert mib(architecture, hparams, ContextParams(32768)) == [kib / 1024, 0]


def test_an_unknown_architecture_is_sized_by_its_keys():
    assert mib("newer", QWEN_27B, ContextParams(4096)) == mib(
        "qwen35", QWEN_27B, ContextParams(4096)
    )
    patterned = heads(24, 8, 64, attention__sliding_window=128, attention__sliding_window_pattern=2)
    assert mib("newer", patterned, ContextParams(131072)) == [3090, 0]


def mismatches(rows):
    return [
        (row["architecture"], flags, printed, computed)
        for row in rows
        for (flags, context), printed in zip(
            architectures.SETTINGS.items(), row["printed_mib"], strict=True
        )
        # Each printed buffer is rounded to 0.01 MiB.
        if (computed := mib(row["architecture"], row["hparams"], context))
        and printed not in (None, pytest.approx(computed, rel=0.01, abs=0.015))
    ]


def check_all(rows):
    assert len(rows) > 100
    assert all(row["architecture"] in KNOWN and row["printed_mib"][0] for row in rows)
    assert mismatches(rows) == []


def test_sizes_recorded_from_the_engine_for_each_architecture():
    check_all(list(map(json.loads, architectures.RECORDED.read_text().splitlines())))


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_sizes_that_the_built_engine_prints_for_each_architecture(built_engine):
    check_all(list(architectures.observe(built_engine, architectures.write_models())))
