"""Threads. Without -t the engine takes the physical cores, while `-t 0` takes every logical CPU."""

from stoker.facts.launch import Option
from stoker.facts.reports import Note
from stoker.plan.preset.inputs import Decisions, Inputs, integer, positive

_AFFINITY = ("-C", "--cpu-mask", "-Cr", "--cpu-range", "--cpu-strict")
# Without -tb, the engine overwrites these with the settings for generation.
_BATCH_TUNING = (
    *("-Cb", "--cpu-mask-batch", "-Crb", "--cpu-range-batch"),
    *("--cpu-strict-batch", "--prio-batch", "--poll-batch"),
)


def threads(inputs: Inputs) -> Decisions:
    for name in ("THREADS", "THREADS_BATCH"):
        number = integer(inputs.key(name) or "0")
        if number is None or number < 0:
            yield inputs.bad_value(name, "a number of threads, or 0 for automatic")
    generation = _generation_threads(inputs)
    if generation:
        yield generation
        if generation.source == "planner":
            yield Note(
                "threads-limited",
                f"Using {inputs.facts.threads} threads: the engine would not see that this "
                "process is kept to so many cores.",
            )
    if inputs.extra.has("-tb"):
        return
    if count := positive(inputs.key("THREADS_BATCH")):
        yield inputs.option("-tb", "THREADS_BATCH", count)
    elif inputs.extra.has(*_BATCH_TUNING):
        value = generation.values[0] if generation else inputs.extra.value("-t") or "0"
        yield Option("-tb", (value,), "planner", "keeps the CPU settings given for batches")
        if value == "0":
            yield Note(
                "batch-threads-all",
                "-tb 0 keeps the CPU settings given for batches, and takes every logical CPU. "
                "THREADS_BATCH chooses the number.",
            )


def _generation_threads(inputs: Inputs) -> Option | None:
    if inputs.extra.has("-t"):
        return None
    if count := positive(inputs.key("THREADS")):
        return inputs.option("-t", "THREADS", count)
    if inputs.facts.threads > 0 and not inputs.extra.has(*_AFFINITY):
        return Option("-t", (str(inputs.facts.threads),), "planner", "the cores that are allowed")
    return None
