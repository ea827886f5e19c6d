"""The doctor's answer for a log, and for a good log against a bad one.

`find` applies the rules to each run, ranks their findings, and folds symptoms under their causes.
`diagnose` adds the verdict, an outline of the last load, and what to collect next.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from stoker.doctor import gpu_rules, rules
from stoker.doctor.findings import (
    ADVICE,
    FATAL,
    GPU_FAILURES,
    Change,
    Comparison,
    Diagnosis,
    Evidence,
    Finding,
    Verdict,
    finding,
    symptom,
)
from stoker.doctor.reading import read_runs
from stoker.doctor.run import ListedGpu, Run, evidence_of, vector_extensions
from stoker.hardware import format_version
from stoker.units import format_bytes

_RULES = (
    rules.stated_causes,
    rules.likely_out_of_memory,
    gpu_rules.throttling,
    rules.partial_offload,
    rules.beyond_ram,
    rules.graph_splits,
    rules.vision_splits,
    rules.no_simd,
    rules.slow_load,
    rules.restarted_prompts,
)
_WITHOUT_GPU = ("partial-offload", "flash-attention-unavailable", "graph-splits", "wrong-gpu")
# What each cause brings about, when both are seen in one run.
_EFFECTS: dict[str, tuple[str, ...]] = {
    **{code: (*GPU_FAILURES[at + 1 :], *_WITHOUT_GPU) for at, code in enumerate(GPU_FAILURES)},
    "illegal-instruction": ("slow-load",),
    "corrupt-model": ("out-of-ram",),
    "out-of-vram": ("partial-offload", "slow-load"),
    "out-of-ram": ("slow-load",),
    "vgpu-unlicensed": ("slow-load", "gpu-throttled"),
}

_MOST_UNEXPLAINED = 5
_WHOLE_LOG = (
    "The server's log from its start to the end of one slow request. For Ollama, set "
    "OLLAMA_DEBUG=1 and take `journalctl -u ollama --no-pager`, `docker logs`, or server.log in "
    "~/.ollama/logs or %LOCALAPPDATA%\\Ollama. For llama-server, add -lv 4."
)
_DRIVER_REPORT = (
    "`nvidia-smi -q`, taken while the model generates. It shows the driver, the licence, and the "
    "limits of heat and power."
)
_LICENCE = (
    "`nvidia-smi -q | grep License`. This is a virtual GPU, which without a licence becomes very "
    "slow about 20 minutes after boot."
)
_SYSTEM_LOG = "`sudo dmesg -T` from just after the failure. It shows GPU resets and lack of memory."
_OTHER_VERSION = (
    "The same load on the newest engine, and the file's checksum. The engine expects another "
    "format or other tensors, which is more often a difference of versions than damage."
)
_GOOD_RUN = "A log from when it was fast, if there is one, for `stoker doctor --compare GOOD BAD`."

_NOISE = 1.2
# The facts in which a cause shows.
_SHOWN_BY = {
    **dict.fromkeys(GPU_FAILURES, ("Driver", "Runs on", "Back ends", "Layers", "Weights")),
    "wrong-gpu": ("GPUs found", "Weights"),
    "partial-offload": ("Layers", "Weights", "Context"),
    "out-of-vram": ("Context", "KV cache"),
    "out-of-ram": ("Context", "KV cache"),
    "graph-splits": ("Graph splits",),
    "flash-attention-unavailable": ("Flash attention",),
    "cpu-no-simd": ("SIMD",),
    "cpu-oversubscribed": ("Threads",),
    "slow-load": ("Load",),
}
# Where no rule speaks, the changes most likely to alter speed come first.
_SUSPECTS = (
    *("Model", "Layers", "GPUs found", "Back ends", "Graph splits", "SIMD", "Threads"),
    *("Flash attention", "Context", "Engine", "Driver"),
)


def diagnose_text(text: str, file: str) -> Diagnosis:
    return diagnose(read_runs(text.split("\n"), file))


def diagnose(runs: Sequence[Run]) -> Diagnosis:
    """Returns the verdict and the findings, with what to collect if the evidence falls short."""
    if not runs:
        summary = "This is not a log of Ollama, llama.cpp or nvidia-smi, so it shows nothing."
        return Diagnosis("not-a-log", summary, (), collect=(_WHOLE_LOG,))
    findings = tuple(find(runs))
    unexplained = tuple(_unexplained(runs, findings))[:_MOST_UNEXPLAINED]
    verdict, summary = _verdict(runs, findings, unexplained)
    collect = [_LICENCE] if _is_licence_unknown(runs) else []
    if unexplained or verdict != "fault":
        collect += _evidence_to_collect(runs, unexplained)
    facts = _outline(runs, findings)
    return Diagnosis(verdict, summary, findings, facts, unexplained, tuple(collect))


def compare(before: Sequence[Run], after: Sequence[Run]) -> Comparison:
    """Returns what changed between a good run and a bad one, and which change explains it."""
    old, new = diagnose(before), diagnose(after)
    appeared = _only_in(new.findings, old.findings)
    gone = _only_in(old.findings, new.findings)
    changes = [
        Change(label, old.facts.get(label, ""), new.facts.get(label, ""))
        for label in new.facts | old.facts
        if old.facts.get(label) != new.facts.get(label)
    ]
    explanation, labels = _explain(appeared, gone, changes)
    marked = (replace(c, explains=c.fact in labels and bool(c.before and c.after)) for c in changes)
    summary = f"{_speed(before, after)} {explanation}".strip()
    findings = (*appeared, *_only_in(new.findings, appeared))
    return Comparison(new.verdict, summary, tuple(marked), findings)


def find(runs: Sequence[Run]) -> list[Finding]:
    """Returns one finding for each cause, root causes first, with symptoms folded under them.

    Each run is judged alone, but knows whether a GPU worked earlier in its server's life and
    whether the next load succeeded. The findings of all runs are then merged by code.
    """
    known_gpus, limits = gpu_rules.gpus_on_machine(runs), rules.cpu_limits(runs)
    found: list[Finding] = []
    for session in _sessions(runs):
        has_worked = False
        for run, after in zip_longest(session, session[1:]):
            causes = _causes(run, known_gpus, has_worked)
            causes |= _by_code(rules.too_many_threads(run, limits))
            if after and after.says("ready") and not run.says("ready", "failure"):
                causes.pop("out-of-vram", None)  # The next load was the retry.
            found += _folded(causes, run)
            has_worked = has_worked or (run.says("ready") and run.has_weights_on_gpu())
        found += rules.reloading(session)
    merged = _by_code(found)
    if licence := merged.get("vgpu-unlicensed"):  # It is seldom in the same file as its effects.
        effects = [merged.pop(code) for code in _EFFECTS[licence.code] if code in merged]
        merged[licence.code] = replace(licence, symptoms=(*licence.symptoms, *effects))
    if old := merged.get("driver-too-old"):
        merged[old.code] = _with_versions(old, runs)
    return sorted(merged.values(), key=lambda f: (f.severity != "fault", [*ADVICE].index(f.code)))


def _sessions(runs: Sequence[Run]) -> Iterator[list[Run]]:
    """Groups the runs from each start of a server to the next."""
    session: list[Run] = []
    for run in runs:
        if session and (run.file != session[-1].file or run.says("configured", "listening")):
            yield session
            session = []
        session.append(run)
    yield session


def _causes(run: Run, known_gpus: Sequence[ListedGpu], has_worked: bool) -> dict[str, Finding]:
    found = [cause for rule in _RULES for cause in rule(run)]
    found += [*gpu_rules.failures(run, known_gpus), *gpu_rules.wrong_gpu(run, known_gpus)]
    found += () if has_worked else gpu_rules.older_gpu(run)
    causes = _by_code(found)
    if run.is_on_cpu_alone() and not causes.keys().isdisjoint(GPU_FAILURES):
        causes.pop("partial-offload", None)  # It was not for lack of room.
    if has_worked and run.says("launched") and (unseen := causes.get("gpu-not-visible")):
        causes.setdefault("gpu-lost", finding("gpu-lost", unseen.evidence, "It worked earlier."))
        del causes[unseen.code]
    return causes


def _by_code(findings: Iterable[Finding]) -> dict[str, Finding]:
    """Keeps the first finding of each code, or its first fault."""
    chosen: dict[str, Finding] = {}
    for found in findings:
        known = chosen.get(found.code)
        if known is None or (known.severity != "fault" and found.severity == "fault"):
            chosen[found.code] = found
    return chosen


def _folded(causes: dict[str, Finding], run: Run) -> Iterator[Finding]:
    fallback = rules.cpu_fallback(run) if not causes.keys().isdisjoint(GPU_FAILURES) else None
    failures = run.quotes("failure")
    for code in ADVICE:
        if (cause := causes.pop(code, None)) is None:
            continue
        effects = _EFFECTS.get(code, ())
        if code == "partial-offload" and cause.severity == "warning":
            effects = ("graph-splits",)
        symptoms = [causes.pop(effect) for effect in effects if effect in causes]
        if fallback and code in GPU_FAILURES:
            symptoms.append(fallback)
            fallback = None
        if code in FATAL and (others := [q for q in failures if q not in cause.evidence]):
            symptoms.append(symptom("engine-failed", "The load or the request failed.", others))
            failures = []
        yield replace(cause, symptoms=tuple(symptoms))


def _with_versions(found: Finding, runs: Sequence[Run]) -> Finding:
    driver = next((run.driver_cuda for run in runs if run.driver_cuda), None)
    build = next((fact for run in runs if (fact := run.build_cuda or run.toolkit)), None)
    if not (driver and build and driver.value < build.value):
        return found
    newest, needed = format_version(driver.value), format_version(build.value)
    detail = f"It runs CUDA up to {newest}, and the toolkit is {needed}."
    quotes = finding(found.code, [*found.evidence[:2], *evidence_of(driver, build)]).evidence
    return replace(found, summary=f"{found.summary} {detail}", evidence=quotes)


def _is_licence_unknown(runs: Sequence[Run]) -> bool:
    is_known = any(run.says("licensed", "vgpu-unlicensed") for run in runs)
    return not is_known and any(run.says("virtual-gpu") for run in runs)


def _unexplained(runs: Sequence[Run], findings: Sequence[Finding]) -> Iterator[Evidence]:
    codes = {finding.code for finding in findings}
    for run in runs:
        if codes.isdisjoint((*FATAL, "slow-load")):
            yield from dict.fromkeys(run.quotes("other-format", "failure"))
        is_gpu_unused = run.gpus and run.is_on_cpu_alone() and not run.says("gpu-declined")
        is_explained = not codes.isdisjoint((*GPU_FAILURES, "partial-offload"))
        if (is_gpu_unused or run.says("cpu-fallback")) and not is_explained:
            fallback = rules.cpu_fallback(run)
            yield from fallback.evidence[:1] if fallback else ()


def _verdict(
    runs: Sequence[Run], findings: Sequence[Finding], unexplained: Sequence[Evidence]
) -> tuple[Verdict, str]:
    faults = sum(finding.severity == "fault" for finding in findings)
    counts = ((faults, "fault"), (len(findings) - faults, "warning"))
    if found := " and ".join(f"{n} {kind}{'s' * (n > 1)}" for n, kind in counts if n):
        return "fault" if faults else "warning", f"Found {found}."
    if unexplained:
        return "inconclusive", "Something went wrong, but the evidence does not show why."
    if any(run.says("ready") or run.gpu_reports for run in runs):
        return "healthy", "Found no fault."
    return "inconclusive", "Found no fault so far, but the log does not show a whole load."


def _evidence_to_collect(runs: Sequence[Run], unexplained: Sequence[Evidence]) -> Iterator[str]:
    if any(run.says("other-format") for run in runs):
        yield _OTHER_VERSION
    if not any(run.bytes_by_device() and run.says("ready", "failure") for run in runs):
        yield _WHOLE_LOG
    has_nvidia = any(run.driver or any("NVIDIA" in gpu.name for gpu in run.gpus) for run in runs)
    readings = {name for run in runs for report in run.gpu_reports for name in report.readings}
    if has_nvidia and readings.isdisjoint(("temperature_limit", "temperature_margin")):
        yield _DRIVER_REPORT
    yield _SYSTEM_LOG if unexplained else _GOOD_RUN


def _outline(runs: Sequence[Run], findings: Sequence[Finding]) -> dict[str, str]:
    """Describes the last load and what followed it, with the driver from wherever it is named."""
    last = _last_load(runs)
    facts = {"Engine": "", "Model": "", "Driver": "", "Cards": "", "GPUs found": ""}
    for run in runs:
        facts |= _known(_machine(run))
    facts["Runs on"] = _processor(runs[last], findings)
    for run in runs[last:]:
        facts |= _known(_load(run) | _speeds(run))
    return _known(facts)


def _last_load(runs: Sequence[Run]) -> int:
    return max((at for at, run in enumerate(runs) if run.layers or run.buffers), default=0)


def _processor(run: Run, findings: Sequence[Finding]) -> str:
    if run.is_on_cpu_alone():
        return "the CPU"
    if layers := run.offload():
        return "the GPU" if layers.value.on_gpu >= layers.value.total else "the GPU and the CPU"
    if not run.generation_rate:
        return ""
    has_failed = any(finding.code in GPU_FAILURES for finding in findings)
    return "the GPU" if run.says("gpu-works") else "the CPU" if has_failed else ""


def _known(facts: dict[str, str]) -> dict[str, str]:
    return {label: value for label, value in facts.items() if value}


def _machine(run: Run) -> dict[str, str]:
    cuda = f"for CUDA up to {format_version(run.driver_cuda.value)}" if run.driver_cuda else ""
    cards = (report.name.value for report in run.gpu_reports if report.name)
    return {
        "Engine": run.version.value if run.version else "",
        "Driver": ", ".join(filter(None, [run.driver.value if run.driver else "", cuda])),
        "Cards": ", ".join(dict.fromkeys(cards)),
        "GPUs found": ", ".join(dict.fromkeys(gpu.name for gpu in run.gpus)),
    }


def _load(run: Run) -> dict[str, str]:
    layers = run.offload()
    estimate = "" if run.layers or run.is_on_cpu_alone() else ", by Ollama's estimate"
    cores = f" on {run.cores.value:g} processors" if run.cores else ""
    return {
        "Model": run.model.value if run.model else "",
        "Back ends": ", ".join(sorted(run.backends.value)) if run.backends else "",
        "SIMD": " ".join(vector_extensions(run.simd.value)) or "none" if run.simd else "",
        "Threads": f"{run.threads.value}{cores}" if run.threads else "",
        "Layers": "{} of {} on the GPU".format(*layers.value) + estimate if layers else "",
        "Weights": _by_device(run, "model"),
        "KV cache": _by_device(run, "KV"),
        "Context": f"{run.context.value} tokens" if run.context else "",
        "Flash attention": run.flash_attention.value if run.flash_attention else "",
        "Graph splits": str(run.splits.value) if run.splits else "",
    }


def _by_device(run: Run, kind: str) -> str:
    sizes = sorted(run.bytes_by_device(kind).items())
    return ", ".join(f"{format_bytes(size)} in {name}" for name, size in sizes)


def _speeds(run: Run) -> dict[str, str]:
    figures = (
        ("Load", run.load_seconds, "s"),
        ("Prompt", run.prompt_rate, "tokens/s"),
        ("Generation", run.generation_rate, "tokens/s"),
        ("Last request", run.request_seconds, "s"),
    )
    return {label: f"{fact.value:.1f} {unit}" for label, fact, unit in figures if fact}


def _only_in(findings: Sequence[Finding], others: Sequence[Finding]) -> list[Finding]:
    return [found for found in findings if all(found.code != other.code for other in others)]


def _explain(
    appeared: Sequence[Finding], gone: Sequence[Finding], changes: Sequence[Change]
) -> tuple[str, Sequence[str]]:
    if appeared:
        code = appeared[0].code
        return f"What explains the change is {code}, which is new.", _SHOWN_BY.get(code, ())
    if gone:
        code = gone[0].code
        return f"The first run had {code}, and the second does not.", _SHOWN_BY.get(code, ())
    changed = {change.fact for change in changes if change.before and change.after}
    if suspect := next((label for label in _SUSPECTS if label in changed), None):
        return f"No fault is new. The change most likely to matter is in: {suspect}.", (suspect,)
    return "No fault is new, and the logs show no change of set-up.", ()


def _speed(before: Sequence[Run], after: Sequence[Run]) -> str:
    measures = (
        ("Generation is", "generation_rate", 1),
        ("Prompt processing is", "prompt_rate", 1),
        ("The last request, whose length may differ, was", "request_seconds", -1),
    )
    for subject, fact, sign in measures:
        if (old := _figure(before, fact)) and (new := _figure(after, fact)):
            slowdown = (old / new) ** sign
            if 1 / _NOISE < slowdown < _NOISE:
                return f"{subject} about as fast."
            word = "slower" if slowdown > 1 else "faster"
            return f"{subject} {max(slowdown, 1 / slowdown):.1f} times {word}."
    return ""


def _figure(runs: Sequence[Run], name: str) -> float:
    figures = (getattr(run, name) for run in reversed(runs[_last_load(runs) :]))
    return next((float(fact.value) for fact in figures if fact), 0)
