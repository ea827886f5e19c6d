"""Runs the rules in `causes` over the runs of a log, and ranks and folds their findings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from stoker.doctor.causes import gpus, placement, serving
from stoker.doctor.causes.advice import ADVICE, finding, symptom
from stoker.doctor.causes.gpus import GPU_FAILURES
from stoker.doctor.findings import Finding
from stoker.doctor.run import ListedGpu, Run, evidence_of

_RULES = (
    serving.stated_causes,
    gpus.throttling,
    placement.partial_offload,
    placement.beyond_ram,
    placement.graph_splits,
    placement.vision_splits,
    placement.no_simd,
    serving.slow_load,
    serving.restarted_prompts,
)
VERSION_MISMATCHES = ("unknown-architecture", "engine-too-old", "model-too-old")
FATAL = (
    *GPU_FAILURES,
    *VERSION_MISMATCHES,
    *("port-in-use", "illegal-instruction", "corrupt-model", "out-of-vram", "out-of-ram"),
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


def find(runs: Sequence[Run]) -> list[Finding]:
    """Returns one finding for each cause, root causes first, with symptoms folded under them.

    Each run is judged alone, but knows whether a GPU worked earlier in its server's life and
    whether the next load succeeded. The findings of all runs are then merged by code.
    """
    known_gpus, limits = gpus.gpus_on_machine(runs), placement.cpu_limits(runs)
    found: list[Finding] = []
    for session in _sessions(runs):
        has_worked = False
        for run, after in zip_longest(session, session[1:]):
            causes = _causes(run, known_gpus, has_worked)
            causes |= _by_code(placement.too_many_threads(run, limits))
            if after and after.says("ready") and not run.says("ready", "failure"):
                causes.pop("out-of-vram", None)  # The next load was the retry.
            found += _folded(causes, run)
            has_worked = has_worked or (run.says("ready") and run.has_weights_on_gpu())
        found += serving.reloading(session)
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
    found += [*gpus.failures(run, known_gpus), *gpus.wrong_gpu(run, known_gpus)]
    found += () if has_worked else gpus.older_gpu(run)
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
    fallback = placement.cpu_fallback(run) if not causes.keys().isdisjoint(GPU_FAILURES) else None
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
    detail = "It runs CUDA up to {}.{}, and the toolkit is {}.{}.".format(
        *driver.value, *build.value
    )
    quotes = finding(found.code, [*found.evidence[:2], *evidence_of(driver, build)]).evidence
    return replace(found, summary=f"{found.summary} {detail}", evidence=quotes)
