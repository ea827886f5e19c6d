"""Why a GPU is not used, or the wrong one is.

Whether a card is held back, from what its driver reports.
"""

from collections.abc import Iterator, Sequence

from stoker.doctor.causes.advice import finding
from stoker.doctor.findings import Evidence, Finding, Severity
from stoker.doctor.patterns.probes import MAKERS, probes
from stoker.doctor.run import (
    Card,
    Gpu,
    Run,
    evidence_of,
    is_amd,
    is_card,
    is_emulated,
    is_integrated,
    is_outclassed,
    is_weak,
    size_in_bytes,
)

# Each can bring about those after it.
GPU_FAILURES = (
    *("driver-library-mismatch", "driver-too-old", "gpu-lost", "gpu-unsupported"),
    *("gpu-not-visible", "gpu-backend-missing"),
)


def cards_of(runs: Sequence[Run]) -> list[Gpu]:
    """As their driver or another tool lists them, anywhere in the evidence."""
    names = {card.name.value: card.name for run in runs for card in run.cards if card.name}
    listed = (message for run in runs if (message := run.messages.get("card-listed")))
    return [
        *(Gpu(name.value, name.evidence, traits="NVIDIA") for name in names.values()),
        *(Gpu(message.values["card"][:100], message.quotes[0]) for message in listed),
    ]


def failures(run: Run, cards: Sequence[Gpu]) -> Iterator[Finding]:
    present = [*(gpu.evidence for gpu in (*run.gpus, *cards)), *run.quotes("gpu-present")][:1]
    is_idle = run.leaves_gpu_idle()
    is_unused = is_idle and (run.is_on_cpu_alone() or not (run.gpus or run.planned_layers))
    found, makers = list(_too_old(run)), _makers_that_matter(run)
    for code in GPU_FAILURES:
        quotes = run.quotes(*probes(code, *makers))
        signs = present
        if code == "gpu-backend-missing":
            signs = present or run.quotes("gpu-wanted")[:1]
            unusable = run.quotes("probe:any:nothing-usable")
            if unusable and has_backend(run):
                found.append(finding("gpu-not-visible", [*unusable, *evidence_of(run.backends)]))
                continue
            quotes += unusable
            if present or not run.says("launched"):
                quotes += run.quotes("probe:any:built-for-cpu")
        if signs and is_unused and run.says(f"hint:{code}"):
            quotes += [*run.quotes(f"hint:{code}"), *signs]
        if quotes:
            found.append(finding(code, quotes))
    yield from found
    if is_idle and not found and not run.says(*GPU_FAILURES):
        yield from _silent_failure(run, present)


def _makers_that_matter(run: Run) -> list[str]:
    ignored = {"vulkan"} if run.says("no-gpu-found") else set()
    if run.gpus and not run.is_on_cpu_alone():
        if not any(map(is_amd, run.gpus)):
            ignored.add("amd")
        elif not all(map(is_integrated, run.gpus)):
            ignored |= {"nvidia", "vulkan"}
    return [maker for maker in MAKERS if maker not in ignored]


def has_backend(run: Run) -> bool:
    return bool(run.backends and run.backends.value - {"CPU"})


def _too_old(run: Run) -> Iterator[Finding]:
    if run.driver_cuda and run.build_cuda and run.driver_cuda.value[0] < run.build_cuda.value[0]:
        yield finding("driver-too-old", evidence_of(run.driver_cuda, run.build_cuda))


def _silent_failure(run: Run, present: Sequence[Evidence]) -> Iterator[Finding]:
    """No line names a failure, but a GPU is there, or was asked for, and is not used."""
    wanted = [*present, *run.quotes("gpu-wanted")][:1]
    plan = run.planned_layers
    may_lack_backend = not (has_backend(run) or run.used_gpus or (plan and not plan.value.on_gpu))
    # Vulkan is absent from the system line, so only a load shows that no back end is in use.
    has_run = run.is_on_cpu_alone() or run.says("ready", "gpu-wanted", "launched")
    if present and run.says("no-gpu-runner"):
        yield finding("gpu-backend-missing", [*run.quotes("no-gpu-runner"), *present])
    elif quotes := run.quotes(*probes("start-failed", *MAKERS)):
        yield finding("gpu-not-visible", quotes)
    elif may_lack_backend and wanted and run.backends and (has_run or not run.gpus):
        yield finding("gpu-backend-missing", [run.backends.evidence, *wanted])
    elif present and run.says("no-gpu-found") and not run.gpus:
        yield finding("gpu-not-visible", [*run.quotes("no-gpu-found"), *present])
    elif run.says("gpu-configured") and run.says("no-gpu-found") and not run.gpus:
        quotes = run.quotes("gpu-configured", "no-gpu-found")
        detail = "Ollama's settings name a GPU. Ignore this if the machine has none."
        yield finding("gpu-not-visible", quotes, detail, "warning")
    elif run.says("probe:any:search-failed") and run.says("no-gpu-found"):
        quotes = run.quotes("probe:any:search-failed", "no-gpu-found")
        detail = "The search for GPUs crashed or timed out. Ignore this if the machine has none."
        yield finding("gpu-not-visible", quotes, detail, "warning")
    elif may_lack_backend and plan and run.is_on_cpu_alone() and not run.layers:
        weights = (size.evidence for size in run.buffers.values())
        yield finding("gpu-backend-missing", [plan.evidence, *weights])


def wrong_gpu(run: Run, cards: Sequence[Gpu]) -> Iterator[Finding]:
    weak = next(filter(is_weak, _in_use(run)), None)
    better = next((gpu for gpu in (*run.gpus, *cards) if is_card(gpu) and not is_weak(gpu)), None)
    if weak and better:
        detail = f"It uses {weak.name}, and there is {better.name}."
        yield finding("wrong-gpu", [weak.evidence, better.evidence], detail)
    elif weak and all(map(is_emulated, run.gpus or [weak])):
        detail = f"{weak.name} is the CPU, which stands in for a GPU that Vulkan has no driver for."
        yield finding("gpu-not-visible", [weak.evidence], detail)
    elif (dropped := run.messages.get("card-dropped")) and _may_leave_card_idle(run):
        detail = f"Ollama takes {dropped.values['card'][:100]} for integrated graphics."
        yield finding("wrong-gpu", dropped.quotes, detail, "warning")


def _may_leave_card_idle(run: Run) -> bool:
    """Ollama prefers the GPU with the most memory, and integrated graphics count the system's."""
    return not any(map(is_card, run.gpus)) or (any(map(is_weak, run.gpus)) and not _in_use(run))


def older_card(run: Run) -> Iterator[Finding]:
    """Only for a server's first load: later, another model may fill the newer card."""
    used, required = _in_use(run), run.messages.get("required")
    if not (used and required):
        return
    for gpu in run.gpus:
        has_room = gpu.free >= size_in_bytes(required.values["size"])
        if has_room and all(is_outclassed(old, gpu) for old in used):
            detail = f"It uses {used[0].name}, and {gpu.name} has room."
            yield finding("wrong-gpu", [used[0].evidence, gpu.evidence], detail, "warning")


def _in_use(run: Run) -> list[Gpu]:
    if run.is_on_cpu_alone():
        return []
    by_label = {gpu.label: gpu for gpu in (*run.gpus, *run.used_gpus)}
    if listed := [by_label[label] for label in run.held() + run.held("KV") if label in by_label]:
        return listed
    return run.used_gpus or (run.gpus if len(run.gpus) == 1 else [])


_POWER_CAP = "sw power cap"
_EVEN_WHEN_IDLE = ("hw thermal slowdown", "hw power brake slowdown")
_BUSY = 80
_FAST = 0.75
_IDLE = 10
_LOW_STATE = 5
# Megahertz. A working card runs at 1,000 or more.
_CRAWL = 500
# No consumer or data-centre card is meant to run for long above this.
_TOO_HOT = 93
_SLOWED_FOR_LONG = 600
# Watts. A laptop's firmware sets such a limit on battery, or with a weak charger.
_STARVED = 20


def throttling(run: Run) -> Iterator[Finding]:
    for card in run.cards:
        yield from _reasons(card)
        for severity, detail, names in _signs({n: seen.value for n, seen in card.readings.items()}):
            evidence = evidence_of(*map(card.readings.get, names))
            yield finding("gpu-throttled", evidence, detail, severity)


def _reasons(card: Card) -> Iterator[Finding]:
    reasons = {reason.value.lower() for reason in card.slowdowns}
    detail = f"The driver reports {', '.join(reason.value for reason in card.slowdowns)}."
    clock, fastest = (card.readings.get(name) for name in ("clock", "max_clock"))
    # A healthy card at full load meets its power cap too.
    if reasons == {_POWER_CAP} and clock and fastest and clock.value >= _FAST * fastest.value:
        return
    use = card.readings.get("use")
    is_idle = "idle" in reasons or (reasons == {_POWER_CAP} and use and use.value < _IDLE)
    if reasons and not (is_idle and reasons.isdisjoint(_EVEN_WHEN_IDLE)):
        severity: Severity = "warning" if reasons == {_POWER_CAP} else "fault"
        yield finding("gpu-throttled", evidence_of(*card.slowdowns), detail, severity)


def _signs(readings: dict[str, float]) -> Iterator[tuple[Severity, str, tuple[str, ...]]]:
    """Power drawn is not among them: some sensors report several times the cap."""
    temperature, limit = readings.get("temperature", 0), readings.get("temperature_limit", 0)
    is_busy = readings.get("use", 0) >= _BUSY
    if 0 < limit <= temperature + 1:
        detail = f"It is at {temperature:g} C, and its limit is {limit:g} C."
        yield "fault", detail, ("temperature", "temperature_limit")
    if readings.get("temperature_margin", 1) <= 0:
        yield "fault", "It is at its temperature limit.", ("temperature_margin",)
    if temperature >= _TOO_HOT and not limit:
        yield "warning", f"It is at {temperature:g} C.", ("temperature",)
    clock, fastest = readings.get("clock", 0), readings.get("max_clock", 0)
    if is_busy and 0 < clock < fastest / 3:
        detail = f"Under load it runs at {clock:g} of {fastest:g} MHz."
        yield "fault", detail, ("clock", "max_clock", "use")
    if is_busy and 0 < clock < _CRAWL and not fastest:
        yield "warning", f"Under load it runs at {clock:g} MHz.", ("clock", "use")
    if is_busy and readings.get("state", 0) >= _LOW_STATE:
        yield "warning", "Under load it stays in a low power state.", ("state", "use")
    cap, default = readings.get("power_limit", 0), readings.get("default_power_limit", 0)
    if 0 < cap <= default / 2:
        detail = f"Its power limit is {cap:g} W, against {default:g} W by default."
        yield "warning", detail, ("power_limit", "default_power_limit")
    if is_busy and 0 < cap <= _STARVED:
        yield "warning", f"Its power limit is only {cap:g} W.", ("power_limit", "use")
    if (slowed := readings.get("slowed_seconds", 0)) >= _SLOWED_FOR_LONG:
        yield (
            "warning",
            f"It has been slowed for {slowed / 60:.0f} minutes in all.",
            ("slowed_seconds",),
        )
