"""A short, dated table of good models, and which of them fit this machine. It needs no network."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from stoker.bench.bandwidth import DecodeSpeed, SpeedPredictor
from stoker.engine.registry import Engines
from stoker.errors import DoesNotFitError
from stoker.gguf.header import ModelFacts
from stoker.launch.plan import LaunchPlan
from stoker.launch.sketch import Sketch, fits, plan_absent
from stoker.launch.sources import for_server
from stoker.launch.survey import survey
from stoker.settings import Settings

Purpose = Literal["chat", "coding", "vision", "embedding"]
RunsOn = Literal["CPU", "GPU", "CPU/GPU"]

_TABLE_DATE = "2026-12"


@dataclass(frozen=True)
class Recommendation:
    name: str
    """As `stoker pull` takes it."""
    purposes: tuple[Purpose, ...]
    download_bytes: int
    fits: bool
    runs_on: RunsOn | None = None
    largest_context: int | None = None
    speed: DecodeSpeed | None = None


@dataclass(frozen=True)
class Recommendations:
    date: str
    """The month in which the table was last revised."""
    models: list[Recommendation]


@dataclass(frozen=True)
class _Entry:
    repository: str
    purposes: tuple[Purpose, ...]
    weights: Sketch
    projector_bytes: int = 0


def _shape(
    blocks: int, width: int, hidden: int, heads: tuple[int, int, int], context: int
) -> dict[str, int]:
    """`heads` are the count of query heads, the count of KV heads, and their length."""
    names = ("head_count", "head_count_kv", "key_length", "value_length")
    return {
        "block_count": blocks,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "context_length": context,
        **{f"attention.{name}": n for name, n in zip(names, (*heads, heads[2]), strict=True)},
    }


def _experts(count: int, used: int, hidden: int) -> dict[str, int]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": hidden}


def _qwen35(shape: Mapping[str, int], inner: int, size: int, *, is_tied: bool = False) -> Sketch:
    """Qwen3.5 and its successors have one vocabulary, and three recurrent layers in four."""
    recurrent = {"conv_kernel": 4, "state_size": 128, "group_count": 16, "inner_size": inner}
    hparams = {**shape, **{f"ssm.{key}": value for key, value in recurrent.items()}}
    architecture = "qwen35moe" if "expert_count" in shape else "qwen35"
    return Sketch(architecture, "generation", hparams, 248_320, is_tied, "Q4_K_M", size, 4.85)


_LONG = 262_144
# Every model for chat or coding calls tools. Sizes are those of the published files.
_TABLE = (
    _Entry(
        "unsloth/Qwen3.5-2B-GGUF",
        ("chat", "vision"),
        _qwen35(_shape(24, 2048, 6144, (8, 2, 256), _LONG), 2048, 1_280_835_840, is_tied=True),
        668_227_264,
    ),
    _Entry(
        "unsloth/Qwen3.5-4B-GGUF",
        ("chat", "vision"),
        _qwen35(_shape(32, 2560, 9216, (16, 4, 256), _LONG), 4096, 2_740_937_888, is_tied=True),
        672_423_616,
    ),
    _Entry(
        "unsloth/Qwen3.5-9B-GGUF",
        ("chat", "coding", "vision"),
        _qwen35(_shape(32, 4096, 12288, (16, 4, 256), _LONG), 4096, 5_680_522_464),
        918_166_080,
    ),
    _Entry(
        "ggml-org/gpt-oss-20b-GGUF",
        ("chat", "coding"),
        Sketch(
            "gpt-oss", "generation",
            _shape(24, 2880, 2880, (64, 8, 64), 131_072)
            | _experts(32, 4, 2880)
            | {"attention.sliding_window": 128},
            201_088, False, "MXFP4", 12_109_566_624, 4.25,
        ),
    ),
    _Entry(
        "unsloth/Qwen3.8-27B-GGUF",
        ("chat", "coding", "vision"),
        _qwen35(_shape(64, 5120, 17408, (24, 4, 256), _LONG), 6144, 16_464_440_224),
        927_607_488,
    ),
    _Entry(
        "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF",
        ("coding",),
        Sketch(
            "qwen3moe", "generation",
            _shape(48, 2048, 6144, (32, 4, 128), _LONG) | _experts(128, 8, 768),
            151_936, False, "Q4_K_M", 18_556_689_568, 4.85,
        ),
    ),
    _Entry(
        "unsloth/Qwen3.6-35B-A3B-GGUF",
        ("chat", "coding", "vision"),
        _qwen35(
            _shape(40, 2048, 0, (16, 2, 256), _LONG) | _experts(256, 8, 512), 4096, 22_134_528_992
        ),
        899_283_680,
    ),
    _Entry(
        "ggml-org/embeddinggemma-300M-GGUF",
        ("embedding",),
        Sketch(
            "gemma-embedding", "embedding", _shape(24, 768, 1152, (3, 1, 256), 2048),
            262_144, True, "Q8_0", 333_590_944, 8.5,
        ),
    ),
    _Entry(
        "Qwen/Qwen3-Embedding-0.6B-GGUF",
        ("embedding",),
        Sketch(
            "qwen3", "embedding",
            _shape(28, 1024, 3072, (16, 8, 128), 32_768) | {"pooling_type": 3},
            151_669, True, "Q8_0", 639_150_592, 8.5,
        ),
    ),
)  # fmt: skip


def recommend_models(settings: Settings) -> Recommendations:
    """Plans each model of the table here. The first call takes a second to measure the RAM."""
    engine = Engines(settings).current()
    server = for_server(settings, engine)
    machine = survey(engine, server, settings)
    predictor = SpeedPredictor(settings.paths)

    def judge(entry: _Entry) -> Recommendation:
        name = f"hf.co/{entry.repository}:{entry.weights.quantization}"
        listed = name, entry.purposes, entry.weights.size + entry.projector_bytes
        facts = entry.weights.facts()
        with suppress(DoesNotFitError):
            if fits(plan := plan_absent(name, facts, _projector(entry), server, engine, machine)):
                context = min(plan.largest_context, facts.context_length)
                speed = predictor.predict(plan)
                return Recommendation(*listed, True, _placement(plan), context, speed)
        return Recommendation(*listed, fits=False)

    return Recommendations(_TABLE_DATE, list(map(judge, _TABLE)))


def _projector(entry: _Entry) -> ModelFacts | None:
    if not entry.projector_bytes:
        return None
    return ModelFacts("clip", "embedding", 0, 0, "F16", None, {}, {"v": entry.projector_bytes})


def _placement(plan: LaunchPlan) -> RunsOn:
    if not any(device.use.weights for device in plan.devices[1:]):
        return "CPU"
    return "CPU/GPU" if any(note.code == "partial-offload" for note in plan.notes) else "GPU"
