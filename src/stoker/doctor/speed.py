"""Tells whether a model has become slower than it was on like work.

Tokens a second depend on drafts, on other requests and on the depth of the context. So what is
compared is the time of one forward pass, given the tokens in it and those before it. `samples_of`
takes samples from a reply, `with_sample` compares each with its peers in the history, and
`slowness` gives the verdict.
"""

import math
import platform
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from stoker import hardware
from stoker.hardware.cpu import cpus_left_by_others, read_system_file
from stoker.launch.config import ModelConfig, Setting
from stoker.launch.plan import LaunchPlan, as_option
from stoker.notes import Note
from stoker.telemetry.timings import Phase, Span, SpeedSample, TimedReply, occupants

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
# In less, the fixed costs of a request hide the speed.
_LEAST_PASSES = 16
_LEAST_PREFILL_TOKENS = 128
# On average. A request holds its model a little longer than the engine works on it.
_UNKNOWN_OCCUPANTS = 0.15
_ENGINE_FIX = "`stoker engine rollback` goes back to the engine before."
_SETUP_FIX = "Undo that, or run `stoker doctor --model MODEL`."


_C = ModelConfig
# The settings that decide the speed, by the flags that name them in stored samples.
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


def setup_of(plan: LaunchPlan) -> dict[str, str]:
    """Returns what decides the speed and can change between launches. It blocks."""
    machine, engine = hardware.detect(), plan.engine
    chosen = {flag: plan.config.choice(setting) for flag, setting in _SETTINGS.items()}
    nvidia = (read_system_file("sys/module/nvidia/version") or "").strip()
    cuda = next((gpu.driver_cuda for gpu in machine.gpus if gpu.driver_cuda), None)
    setup = {
        "engine": f"{engine.name} ({engine.identity[:7]})",
        "CPU kernels": "" if engine.kernels.are_stock else engine.kernels.name,
        "processor": f"{machine.cpu.cores} cores of {machine.cpu.name}",
        "kernel": platform.release(),  # It holds the drivers of all GPUs but NVIDIA's.
        "NVIDIA driver": nvidia or (f"CUDA {cuda[0]}.{cuda[1]}" if cuda else ""),
        "memory": "+".join(device.name for device in plan.devices if device.use.weights),
        **{flag: as_option(choice).values[0] for flag, choice in chosen.items() if choice},
    }
    return {name: value for name, value in setup.items() if value}


def samples_of(
    reply: TimedReply,
    replies: Sequence[TimedReply],
    spans: Sequence[Span],
    setup: Mapping[str, str],
) -> list[SpeedSample] | None:
    """Returns a sample for each phase of the reply that is long enough to time.

    Returns None while it shared the machine with work that `replies` do not account for: a
    request still running or cut off, an embedding, a load, or another model.
    """
    timings, decode, prefill, passes = reply.timings, reply.decode, reply.prefill, _passes(reply)

    def sample(
        phase: Phase, rate: float, seconds: float, width: float, depth: float
    ) -> SpeedSample:
        is_constrained = reply.is_constrained and phase == "writes"
        figures = round(rate, 2), round(seconds, 6), round(width, 2), round(depth)
        return SpeedSample(phase, round(reply.unix_time, 1), *figures, is_constrained, setup)

    samples = []
    if passes >= _LEAST_PASSES and decode.seconds > 0:
        present = [(other, share) for other in replies if (share := _presence(other, decode))]
        if occupants(decode, spans) > sum(share for _, share in present) + _UNKNOWN_OCCUPANTS:
            return None
        width = sum(_tokens_in(other, decode) for other, _ in present) / passes
        depth = sum(_depth(other) * share for other, share in present)
        rate = (timings.predicted_n - 1) / decode.seconds
        samples.append(sample("writes", rate, decode.seconds / passes, width, depth))
    is_long = timings.prompt_n >= _LEAST_PREFILL_TOKENS and prefill.seconds > 0
    if reply.times_prefill and is_long and occupants(prefill, spans) <= 1 + _UNKNOWN_OCCUPANTS:
        rate, depth = timings.prompt_n / prefill.seconds, timings.cache_n + timings.prompt_n / 2
        samples.append(sample("reads", rate, prefill.seconds, timings.prompt_n, depth))
    return samples


def with_sample(history: Sequence[SpeedSample], sample: SpeedSample) -> list[SpeedSample]:
    """Returns the history with the sample, marked as usual or not against its peers.

    A lower speed becomes the norm only by pushing out the usual samples.
    """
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


def slowness(history: Sequence[SpeedSample], setup: Mapping[str, str]) -> Note | None:
    """Returns a warning if the latest replies under `setup` were slow."""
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


def verdict(history: Sequence[SpeedSample], setup: Mapping[str, str]) -> Note | None:
    """Returns `slowness`, as a mere remark if other programs may be the cause. It blocks."""
    note = slowness(history, setup)
    if note and cpus_left_by_others().is_crowded:
        text = f"Other programs are using the CPU, which may explain this: {note.text}"
        return Note("machine-busy", text)
    return note


def _passes(reply: TimedReply) -> int:
    """The first token comes from the prefill, and an accepted draft takes no pass."""
    return max(reply.timings.predicted_n - reply.timings.draft_n_accepted - 1, 0)


def _depth(reply: TimedReply) -> int:
    return reply.timings.cache_n + reply.timings.prompt_n + reply.timings.predicted_n // 2


def _presence(reply: TimedReply, during: Span) -> float:
    return during.share_in(reply.prefill) + during.share_in(reply.decode)


def _tokens_in(reply: TimedReply, during: Span) -> float:
    decoded = (_passes(reply) + reply.timings.draft_n) * reply.decode.share_in(during)
    return decoded + reply.timings.prompt_n * reply.prefill.share_in(during)


def _peers(samples: Sequence[SpeedSample], sample: SpeedSample) -> list[SpeedSample]:
    """Returns the usual samples with the most like work, and among equals the latest."""
    usual = [
        old
        for old in reversed(samples)
        if old.is_usual and old.is_constrained == sample.is_constrained
    ]
    usual.sort(key=lambda old: max(_unlikeness(sample, old), _LIKE_WORK))
    like = sum(_unlikeness(sample, old) <= _LIKE_WORK for old in usual[:_MOST_PEERS])
    return usual[: max(like, _LEAST_PEERS)] if len(usual) >= _LEAST_PEERS else []


def _growth(sample: SpeedSample, peer: SpeedSample) -> tuple[float, float]:
    depth = (sample.depth + _SHALLOW_TOKENS) / (peer.depth + _SHALLOW_TOKENS)
    return sample.width / peer.width, depth


def _unlikeness(sample: SpeedSample, peer: SpeedSample) -> float:
    return math.prod(max(ratio, 1 / ratio) for ratio in _growth(sample, peer))


def _longest_pass(sample: SpeedSample, peer: SpeedSample) -> float:
    """Less work takes no longer, and twice the work at most twice as long."""
    return peer.pass_seconds * math.prod(max(ratio, 1) for ratio in _growth(sample, peer))


def _streak(samples: Sequence[SpeedSample], setup: Mapping[str, str]) -> list[SpeedSample]:
    """Returns the slow samples since the last usual one, the latest first."""
    own = (sample for sample in reversed(samples) if sample.setup == setup)
    return list(takewhile(lambda sample: not sample.is_usual, own))


def _has_lasted(streak: Sequence[SpeedSample]) -> bool:
    seconds = streak[0].ended - streak[-1].ended
    return len(streak) >= _UNEXPLAINED_REPLIES and seconds >= _UNEXPLAINED_SECONDS


def _typical(samples: Sequence[SpeedSample]) -> SpeedSample:
    return sorted(samples, key=lambda sample: sample.slowdown)[(len(samples) - 1) // 2]


def _changes(peers: Sequence[SpeedSample], setup: Mapping[str, str]) -> dict[str, str]:
    """Nothing has changed if this setup has had the usual speed."""
    if not peers or sum(peer.setup == setup for peer in peers) >= _LEAST_PEERS:
        return {}
    before = dict(Counter(tuple(peer.setup.items()) for peer in peers).most_common(1)[0][0])
    return {
        name: f"{name} from {before.get(name, 'unset')} to {setup.get(name, 'unset')}"
        for name in {**before, **setup}
        if before.get(name) != setup.get(name)
    }


def _describe(typical: SpeedSample, changes: Mapping[str, str]) -> Note:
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
