"""A model's samples of speed on disk, and the setup under which each was taken.

Whether a model has become slower than it was on like work.

Tokens a second depend on drafts, on other requests and on the depth of the context. So what is
compared is the time of one pass through the model, given the tokens in it and those before it.

From the timings of replies to samples of speed, with the work that each pass had to do.
"""

import math
import platform
import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import takewhile
from typing import Any, Literal

import msgspec

from stoker import hardware
from stoker.files import load_renewable, save_record
from stoker.hardware.cpu import cpus_left_by_others, read_system_file
from stoker.launch.config import ModelConfig, Setting
from stoker.launch.render import as_option
from stoker.models.in_place import tuning_folder
from stoker.notes import Note
from stoker.scheduler.launch import Launch
from stoker.settings import Settings
from stoker.telemetry.timings import Span, Timings, occupants

Phase = Literal["reads", "writes"]

SLOWER = "slower-than-before"
_KEPT_SAMPLES = 200
_LEAST_PEERS, _MOST_PEERS = 3, 15
# Even in the smallest models, attending to this many tokens costs less than the weights do.
_SHALLOW_TOKENS = 1024
_LIKE_WORK = 1.5
_SLOW = 1.5
# A new setup joins the norm only if it is about as quick, or it would drag the norm down with it.
_ABOUT_AS_QUICK = 1.2
_REPLIES_AFTER_A_CHANGE = 3
# With nothing to blame, a busy moment is the likelier cause, so more is asked.
_UNEXPLAINED_REPLIES, _UNEXPLAINED_SLOWDOWN, _UNEXPLAINED_SECONDS = 6, 2, 60
_ENGINE_FIX = "`stoker engine rollback` goes back to the engine before."
_SETUP_FIX = "Undo that, or run `stoker doctor --model MODEL`."


@dataclass(frozen=True)
class Sample:
    phase: Phase
    ended: float
    rate: float
    """Tokens a second, as the caller saw them."""
    pass_seconds: float
    width: float
    """The tokens in one pass: its own, its drafts, and those of other requests."""
    depth: int
    """The tokens that a pass attends to."""
    is_constrained: bool
    """A grammar or token probabilities add to each pass."""
    setup: Mapping[str, str]
    slowdown: float = 1
    """Against the slower quarter of its peers."""
    is_usual: bool = True
    """Only such samples are peers."""


def with_sample(history: Sequence[Sample], sample: Sample) -> list[Sample]:
    """A lower speed becomes the norm only by pushing out the usual samples."""
    kept = [old for old in history if old.phase == sample.phase]
    others = [old for old in history if old.phase != sample.phase]
    if peers := _peers(kept, sample):
        limit = statistics.quantiles([_longest_pass(sample, peer) for peer in peers])[-1]
        slowdown = sample.pass_seconds / limit
        is_like = statistics.median(_unlikeness(sample, peer) for peer in peers) <= _LIKE_WORK
        is_usual = slowdown < (_ABOUT_AS_QUICK if _changes(peers, sample.setup) else _SLOW)
        if is_usual and not is_like and _streak(kept, sample.setup):
            return list(history)  # It cannot show that the slowness has ended.
        sample = replace(sample, slowdown=round(slowdown, 2), is_usual=is_usual)
    return [*others, *kept[1 - _KEPT_SAMPLES :], sample]


def slowness(history: Sequence[Sample], setup: Mapping[str, str]) -> Note | None:
    """Of the latest replies under `setup`."""
    for phase in ("writes", "reads"):
        samples = [sample for sample in history if sample.phase == phase]
        if streak := _streak(samples, setup):
            changes = _changes(_peers(samples, streak[0]), setup)
            typical = _typical(streak[:_MOST_PEERS])
            if changes:
                is_slow = len(streak) >= _REPLIES_AFTER_A_CHANGE and typical.slowdown >= _SLOW
            else:
                is_slow = _has_lasted(streak) and typical.slowdown >= _UNEXPLAINED_SLOWDOWN
            if is_slow:
                return _describe(typical, changes)
    return None


def _peers(samples: Sequence[Sample], sample: Sample) -> list[Sample]:
    """Those with the most like work, and among equals the latest."""
    usual = [
        old
        for old in reversed(samples)
        if old.is_usual and old.is_constrained == sample.is_constrained
    ]
    usual.sort(key=lambda old: max(_unlikeness(sample, old), _LIKE_WORK))
    like = sum(_unlikeness(sample, old) <= _LIKE_WORK for old in usual[:_MOST_PEERS])
    return usual[: max(like, _LEAST_PEERS)] if len(usual) >= _LEAST_PEERS else []


def _growth(sample: Sample, peer: Sample) -> tuple[float, float]:
    depth = (sample.depth + _SHALLOW_TOKENS) / (peer.depth + _SHALLOW_TOKENS)
    return sample.width / peer.width, depth


def _unlikeness(sample: Sample, peer: Sample) -> float:
    return math.prod(max(ratio, 1 / ratio) for ratio in _growth(sample, peer))


def _longest_pass(sample: Sample, peer: Sample) -> float:
    """Less work takes no longer, and twice the work at most twice as long."""
    return peer.pass_seconds * math.prod(max(ratio, 1) for ratio in _growth(sample, peer))


def _streak(samples: Sequence[Sample], setup: Mapping[str, str]) -> list[Sample]:
    """The latest first."""
    own = (sample for sample in reversed(samples) if sample.setup == setup)
    return list(takewhile(lambda sample: not sample.is_usual, own))


def _has_lasted(streak: Sequence[Sample]) -> bool:
    seconds = streak[0].ended - streak[-1].ended
    return len(streak) >= _UNEXPLAINED_REPLIES and seconds >= _UNEXPLAINED_SECONDS


def _typical(samples: Sequence[Sample]) -> Sample:
    return sorted(samples, key=lambda sample: sample.slowdown)[(len(samples) - 1) // 2]


def _changes(peers: Sequence[Sample], setup: Mapping[str, str]) -> dict[str, str]:
    """Nothing has changed if this setup has had the usual speed."""
    if not peers or sum(peer.setup == setup for peer in peers) >= _LEAST_PEERS:
        return {}
    before = dict(Counter(tuple(peer.setup.items()) for peer in peers).most_common(1)[0][0])
    return {
        name: f"{name} from {before.get(name, 'unset')} to {setup.get(name, 'unset')}"
        for name in {**before, **setup}
        if before.get(name) != setup.get(name)
    }


def _describe(typical: Sample, changes: Mapping[str, str]) -> Note:
    text = (
        f"The model {typical.phase} {typical.slowdown:.1f} times slower than it did on like work: "
        f"{typical.rate:.1f} tokens a second, against {typical.rate * typical.slowdown:.1f}."
    )
    if not changes:
        advice = "Its engine, driver and settings are the same. `stoker doctor` checks the machine."
    else:
        fix = _ENGINE_FIX if "engine" in changes else _SETUP_FIX
        advice = f"What changed: {'; '.join(changes.values())}. {fix}"
    return Note(SLOWER, f"{text} {advice}", "warning")


_FORMAT = 1
_LOCK_SECONDS = 2
_C = ModelConfig
# By the flags under which samples are stored.
_SETTINGS: dict[str, Setting[Any]] = {
    "--threads": _C.threads,
    "--threads-batch": _C.prefill_threads,
    "--ubatch-size": _C.micro_batch,
    "--flash-attn": _C.flash_attention,
    "--cache-type-k": _C.key_type,
    "--cache-type-v": _C.value_type,
    "--gpu-layers": _C.gpu_layers,
    "--n-cpu-moe": _C.cpu_experts,
    "--split-mode": _C.split_mode,
    "--spec-type": _C.draft_kinds,
    "--rpc": _C.workers,
}


@dataclass(frozen=True)
class _Record:
    samples: tuple[Sample, ...]


class SpeedHistory:
    """Everything here blocks."""

    def __init__(self, settings: Settings, launch: Launch) -> None:
        self._launch = launch
        self._path = tuning_folder(settings.paths, launch.model.identity) / "speeds.json"
        self._is_stored = settings.records_traffic
        self._samples: Sequence[Sample] = ()

    @cached_property
    def setup(self) -> dict[str, str]:
        """What decides the speed, and can change between launches."""
        planned, machine = self._launch.plan, hardware.detect()
        chosen = {flag: planned.config.choice(setting) for flag, setting in _SETTINGS.items()}
        nvidia = (read_system_file("sys/module/nvidia/version") or "").strip()
        cuda = next((gpu.driver_cuda for gpu in machine.gpus if gpu.driver_cuda), None)
        setup = {
            "engine": f"{planned.engine.name} ({planned.engine.identity[:7]})",
            "CPU kernels": "" if planned.engine.kernels.are_stock else planned.engine.kernels.name,
            "processor": f"{machine.cpu.cores} cores of {machine.cpu.name}",
            "kernel": platform.release(),  # It holds the drivers of all GPUs but NVIDIA's.
            "NVIDIA driver": nvidia or (f"CUDA {cuda[0]}.{cuda[1]}" if cuda else ""),
            "memory": "+".join(device.name for device in planned.devices if device.use.weights),
            **{flag: as_option(choice).values[0] for flag, choice in chosen.items() if choice},
        }
        return {name: value for name, value in setup.items() if value}

    def add(self, samples: Sequence[Sample]) -> None:
        import filelock  # Not at the top: it would delay every start.

        # Of a model that was removed while loaded, nothing may return.
        if not (self._is_stored and self._launch.model.weights[0].exists()):
            self._samples = reduce(with_sample, samples, list(self._samples))
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            self._samples = reduce(with_sample, samples, self._load())
            save_record(self._path, _Record(tuple(self._samples)), _FORMAT)

    def verdict(self) -> Note | None:
        note = slowness(self._samples, self.setup)
        if note and cpus_left_by_others().is_crowded:
            text = f"Other programs are using the CPU, which may explain this: {note.text}"
            return Note("machine-busy", text)
        return note

    def _load(self) -> list[Sample]:
        record = load_renewable(self._path, _Record, _FORMAT)
        return list(record.samples) if record else []


# In less, the fixed costs of a request hide the speed.
_LEAST_PASSES = 16
_LEAST_READ_TOKENS = 128
# On average. A request holds its model a little longer than the engine works on it.
_UNKNOWN_OCCUPANTS = 0.15
_CONSTRAINTS = (
    *("grammar", "json_schema", "response_format", "tools"),
    *("n_probs", "logprobs", "lora", "dry_multiplier", "mirostat"),
)


@dataclass
class Reply:
    ended: float
    reported: Mapping[str, Any]
    is_constrained: bool
    times_reading: bool
    is_sampled: bool = False

    @classmethod
    def of(
        cls, request: Mapping[str, Any], timings: Mapping[str, Any], times_reading: bool
    ) -> "Reply":
        return cls(time.monotonic(), timings, any(map(request.get, _CONSTRAINTS)), times_reading)

    @cached_property
    def timings(self) -> Timings:
        return msgspec.convert(self.reported, Timings)

    @cached_property
    def writing(self) -> Span:
        return Span(self.ended - self.timings.predicted_ms / 1000, self.ended)

    @cached_property
    def reading(self) -> Span:
        return Span(self.writing.began - self.timings.prompt_ms / 1000, self.writing.began)

    @property
    def passes(self) -> int:
        """The first token comes from reading the prompt, and an accepted draft takes no pass."""
        return max(self.timings.predicted_n - self.timings.draft_n_accepted - 1, 0)

    @property
    def depth(self) -> int:
        return self.timings.cache_n + self.timings.prompt_n + self.timings.predicted_n // 2

    def presence(self, during: Span) -> float:
        return during.share_in(self.reading) + during.share_in(self.writing)

    def tokens_in(self, during: Span) -> float:
        written = (self.passes + self.timings.draft_n) * self.writing.share_in(during)
        return written + self.timings.prompt_n * self.reading.share_in(during)


def samples_of(
    reply: Reply, replies: Sequence[Reply], spans: Sequence[Span], setup: Mapping[str, str]
) -> list[Sample] | None:
    """None while it shared the machine with work that `replies` do not account for.

    That is a request still running or cut off, an embedding, a load, or another model.
    """
    timings, writing, reading = reply.timings, reply.writing, reply.reading
    ended = round(time.time() - time.monotonic() + reply.ended, 1)

    def sample(phase: Phase, rate: float, seconds: float, width: float, depth: float) -> Sample:
        is_constrained = reply.is_constrained and phase == "writes"
        figures = round(rate, 2), round(seconds, 6), round(width, 2), round(depth)
        return Sample(phase, ended, *figures, is_constrained, setup)

    samples = []
    if reply.passes >= _LEAST_PASSES and writing.seconds > 0:
        present = [(other, share) for other in replies if (share := other.presence(writing))]
        if occupants(writing, spans) > sum(share for _, share in present) + _UNKNOWN_OCCUPANTS:
            return None
        width = sum(other.tokens_in(writing) for other, _ in present) / reply.passes
        depth = sum(other.depth * share for other, share in present)
        rate = (timings.predicted_n - 1) / writing.seconds
        samples.append(sample("writes", rate, writing.seconds / reply.passes, width, depth))
    is_long = timings.prompt_n >= _LEAST_READ_TOKENS and reading.seconds > 0
    if reply.times_reading and is_long and occupants(reading, spans) <= 1 + _UNKNOWN_OCCUPANTS:
        rate, depth = timings.prompt_n / reading.seconds, timings.cache_n + timings.prompt_n / 2
        samples.append(sample("reads", rate, reading.seconds, timings.prompt_n, depth))
    return samples
