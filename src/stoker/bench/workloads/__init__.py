"""The table of workloads.

To add one, write an async function that takes the benchmark and the row and returns each server's
samples, usually from `Benchmark.interleave`. Then give it a row here. Reports keep this order.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from stoker.bench.benchmark import Workload
from stoker.bench.workloads import agent, depth, steady, warm
from stoker.errors import InputError

_warm = partial(Workload, group="warm", rounds=3, prepare=warm.announce_duration)
_routed = partial(_warm, needs_router=True)
_agent = partial(Workload, sample=agent.sample, group="agent", rounds=3)
_deep = partial(Workload, sample=depth.sample, group="depth", takes_urls=True)
_steady = partial(Workload, group="default", shares_servers=True, takes_urls=True)
_llama_bench = partial(Workload, group="llama-bench", shares_servers=True)

WORKLOADS = (
    _warm("restart", "s", "A conversation after a restart", warm.restart),
    _routed("unload", "s", "A conversation after an unload", warm.unload),
    _routed("swap", "s", "A conversation after a model swap", warm.swap),
    _routed("turns", "s", "Four conversations on two models", warm.turns, rounds=4),
    _warm("shared-prompt", "s", "A shared system prompt after a restart", warm.shared_prompt),
    _agent("agent-total", "s", "An agent's whole session"),
    _agent("agent-restart", "s", "An agent's new task after a restart"),
    _deep("deep-prefill", "tokens/s", "Prefill of a long conversation"),
    _deep("follow-up", "s", "A follow-up in a long conversation"),
    _deep("deep-decode", "tokens/s", "Decoding in a long conversation"),
    _steady("prose", "tokens/s", "Prose", steady.prose),
    _steady("edit", "tokens/s", "Editing a file", steady.edit),
    _steady("rename", "tokens/s", "A rename on many lines", steady.rename, group=""),
    _steady("prefill", "tokens/s", "Prefill", steady.prefill),
    _steady("4-clients", "tokens/s", "Four clients at once", steady.four_clients),
    _steady("first-token", "ms", "First token", steady.first_token),
    Workload("cold-start", "ms", "Cold start", steady.cold_start, group="default"),
    Workload("memory", "bytes", "Peak memory", steady.peak_memory, rounds=2),
    _llama_bench("pp512", "tokens/s", "llama-bench pp512", steady.pp512),
    _llama_bench("tg128", "tokens/s", "llama-bench tg128", steady.tg128),
)


def choose_workloads(lists: Sequence[str], rounds: int | None = None) -> list[Workload]:
    """Returns the workloads and groups named in the comma-separated lists, or the default group.

    Without `rounds`, each keeps its own number.
    """
    names = {name.strip().lower() for listed in lists for name in listed.split(",")} - {""}
    groups = dict.fromkeys(["default", *(each.group for each in WORKLOADS if each.group), "all"])
    known = [*(each.name for each in WORKLOADS), *groups]
    if unknown := sorted(names.difference(known)):
        raise InputError(f"There is no workload {unknown[0]!r}. Choose from {', '.join(known)}.")
    names = names or {"default"}
    chosen = (each for each in WORKLOADS if names & {each.name, each.group, "all"})
    return [replace(each, rounds=rounds or each.rounds) for each in chosen]
