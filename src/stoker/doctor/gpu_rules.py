"""Rules about GPUs: one that is not used, the wrong one in use, and one that is throttled."""

from collections.abc import Iterator, Sequence

from stoker.doctor.findings import GPU_FAILURES, Evidence, Finding, Severity, finding
from stoker.doctor.patterns.gpu_messages import VENDORS, probes
from stoker.doctor.patterns.values import size_in_bytes
from stoker.doctor.run import GpuReport, ListedGpu, Run, evidence_of

_POWER_CAP = "sw power cap"
_EVEN_WHEN_IDLE = ("hw thermal slowdown", "hw power brake slowdown")
_BUSY_PERCENT = 80
_FAST_CLOCK_SHARE = 0.75
_IDLE_PERCENT = 10
_LOW_STATE = 5
# A working GPU runs at 1,000 or more.
_CRAWLING_MHZ = 500
# No consumer or data-centre GPU is meant to run for long above this.
_TOO_HOT_CELSIUS = 93
_LONG_SLOWDOWN_SECONDS = 600
# A laptop's firmware sets such a limit on battery, or with a weak charger.
_STARVED_WATTS = 20


def gpus_on_machine(runs: Sequence[Run]) -> list[ListedGpu]:
    """Returns the GPUs that a driver or another tool lists anywhere in the evidence."""
    names = {
        report.name.value: report.name for run in runs for report in run.gpu_reports if report.name
    }
    listed = (message for run in runs if (message := run.messages.get("gpu-listed")))
    return [
        *(ListedGpu(name.value, name.evidence, traits="NVIDIA") for name in names.values()),
        *(ListedGpu(message.values["gpu"][:100], message.quotes[0]) for message in listed),
    ]


def failures(run: Run, known_gpus: Sequence[ListedGpu]) -> Iterator[Finding]:
    """Yields the reasons why the run could not use a GPU.

    An error from the search for GPUs counts if its vendor matters here. A hint, which machines
    without a GPU print too, counts only if a GPU is known to be there and is unused. When no line
    names a failure, `_silent_failure` infers one.
    """
    present = [*(gpu.evidence for gpu in (*run.gpus, *known_gpus)), *run.quotes("gpu-present")][:1]
    is_idle = run.leaves_gpu_idle()
    is_unused = is_idle and (run.is_on_cpu_alone() or not (run.gpus or run.planned_layers))
    found, vendors = [], _vendors_that_matter(run)
    if run.driver_cuda and run.build_cuda and run.driver_cuda.value[0] < run.build_cuda.value[0]:
        found.append(finding("driver-too-old", evidence_of(run.driver_cuda, run.build_cuda)))
    for code in GPU_FAILURES:
        quotes = run.quotes(*probes(code, *vendors))
        signs = present
        if code == "gpu-backend-missing":
            signs = present or run.quotes("gpu-wanted")[:1]
            unusable = run.quotes("probe:any:nothing-usable")
            if unusable and run.has_gpu_backend():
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


def wrong_gpu(run: Run, known_gpus: Sequence[ListedGpu]) -> Iterator[Finding]:
    weak = next((gpu for gpu in _in_use(run) if gpu.is_weak), None)
    better = next((g for g in (*run.gpus, *known_gpus) if g.is_discrete and not g.is_weak), None)
    if weak and better:
        detail = f"It uses {weak.name}, and there is {better.name}."
        yield finding("wrong-gpu", [weak.evidence, better.evidence], detail)
    elif weak and all(gpu.is_emulated for gpu in run.gpus or [weak]):
        detail = f"{weak.name} is the CPU, which stands in for a GPU that Vulkan has no driver for."
        yield finding("gpu-not-visible", [weak.evidence], detail)
    elif (dropped := run.messages.get("gpu-dropped")) and _may_leave_discrete_gpu_idle(run):
        detail = f"Ollama takes {dropped.values['gpu'][:100]} for integrated graphics."
        yield finding("wrong-gpu", dropped.quotes, detail, "warning")


def older_gpu(run: Run) -> Iterator[Finding]:
    """Warns of an old GPU in use while a newer one has room.

    This holds only for a server's first load: later, another model may fill the newer GPU.
    """
    used, required = _in_use(run), run.messages.get("required")
    if not (used and required):
        return
    for gpu in run.gpus:
        has_room = gpu.free >= size_in_bytes(required.values["size"])
        if has_room and all(old.is_outclassed_by(gpu) for old in used):
            detail = f"It uses {used[0].name}, and {gpu.name} has room."
            yield finding("wrong-gpu", [used[0].evidence, gpu.evidence], detail, "warning")


def throttling(run: Run) -> Iterator[Finding]:
    for report in run.gpu_reports:
        yield from _reasons(report)
        yield from _signs(report)


def _vendors_that_matter(run: Run) -> list[str]:
    ignored = {"vulkan"} if run.says("no-gpu-found") else set()
    if run.gpus and not run.is_on_cpu_alone():
        if not any(gpu.is_amd for gpu in run.gpus):
            ignored.add("amd")
        elif not all(gpu.is_integrated for gpu in run.gpus):
            ignored |= {"nvidia", "vulkan"}
    return [vendor for vendor in VENDORS if vendor not in ignored]


def _silent_failure(run: Run, present: Sequence[Evidence]) -> Iterator[Finding]:
    """Infers a failure that no line names, when a GPU is there or was asked for and is unused."""
    wanted = [*present, *run.quotes("gpu-wanted")][:1]
    plan = run.planned_layers
    may_lack_backend = not (
        run.has_gpu_backend() or run.used_gpus or (plan and not plan.value.on_gpu)
    )
    # Vulkan is absent from the system line, so only a load shows that no back end is in use.
    has_run = run.is_on_cpu_alone() or run.says("ready", "gpu-wanted", "launched")
    if present and run.says("no-gpu-runner"):
        yield finding("gpu-backend-missing", [*run.quotes("no-gpu-runner"), *present])
    elif quotes := run.quotes(*probes("start-failed", *VENDORS)):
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


def _may_leave_discrete_gpu_idle(run: Run) -> bool:
    """Ollama prefers the GPU with the most memory, and integrated graphics count the system's."""
    may_use_weak = any(gpu.is_weak for gpu in run.gpus) and not _in_use(run)
    return may_use_weak or not any(gpu.is_discrete for gpu in run.gpus)


def _in_use(run: Run) -> list[ListedGpu]:
    if run.is_on_cpu_alone():
        return []
    by_label = {gpu.label: gpu for gpu in (*run.gpus, *run.used_gpus)}
    holders = run.bytes_by_device() + run.bytes_by_device("KV")
    listed = [by_label[label] for label in holders if label in by_label]
    return listed or run.used_gpus or (run.gpus if len(run.gpus) == 1 else [])


def _reasons(report: GpuReport) -> Iterator[Finding]:
    """Yields the throttling that the driver names, unless the GPU is idle or still fast."""
    reasons = {reason.value.lower() for reason in report.slowdowns}
    clock, fastest, use = map(report.readings.get, ("clock", "max_clock", "use"))
    is_capped = reasons == {_POWER_CAP}
    # A healthy GPU at full load meets its power cap too.
    if is_capped and clock and fastest and clock.value >= _FAST_CLOCK_SHARE * fastest.value:
        return
    is_idle = "idle" in reasons or (is_capped and use and use.value < _IDLE_PERCENT)
    if reasons and not (is_idle and reasons.isdisjoint(_EVEN_WHEN_IDLE)):
        detail = f"The driver reports {', '.join(reason.value for reason in report.slowdowns)}."
        quotes = evidence_of(*report.slowdowns)
        yield finding("gpu-throttled", quotes, detail, "warning" if is_capped else "fault")


def _signs(report: GpuReport) -> Iterator[Finding]:
    """Yields the throttling that readings show.

    Power drawn is not among them: some sensors report several times the cap.
    """

    def sign(detail: str, *names: str, severity: Severity = "warning") -> Finding:
        quotes = evidence_of(*map(report.readings.get, names))
        return finding("gpu-throttled", quotes, detail, severity)

    readings = {name: fact.value for name, fact in report.readings.items()}
    temperature, limit = readings.get("temperature", 0), readings.get("temperature_limit", 0)
    is_busy = readings.get("use", 0) >= _BUSY_PERCENT
    if 0 < limit <= temperature + 1:
        detail = f"It is at {temperature:g} C, and its limit is {limit:g} C."
        yield sign(detail, "temperature", "temperature_limit", severity="fault")
    if readings.get("temperature_margin", 1) <= 0:
        yield sign("It is at its temperature limit.", "temperature_margin", severity="fault")
    if temperature >= _TOO_HOT_CELSIUS and not limit:
        yield sign(f"It is at {temperature:g} C.", "temperature")
    clock, fastest = readings.get("clock", 0), readings.get("max_clock", 0)
    if is_busy and 0 < clock < fastest / 3:
        detail = f"Under load it runs at {clock:g} of {fastest:g} MHz."
        yield sign(detail, "clock", "max_clock", "use", severity="fault")
    if is_busy and 0 < clock < _CRAWLING_MHZ and not fastest:
        yield sign(f"Under load it runs at {clock:g} MHz.", "clock", "use")
    if is_busy and readings.get("state", 0) >= _LOW_STATE:
        yield sign("Under load it stays in a low power state.", "state", "use")
    cap, default = readings.get("power_limit", 0), readings.get("default_power_limit", 0)
    if 0 < cap <= default / 2:
        detail = f"Its power limit is {cap:g} W, against {default:g} W by default."
        yield sign(detail, "power_limit", "default_power_limit")
    if is_busy and 0 < cap <= _STARVED_WATTS:
        yield sign(f"Its power limit is only {cap:g} W.", "power_limit", "use")
    if (slowed := readings.get("slowed_seconds", 0)) >= _LONG_SLOWDOWN_SECONDS:
        yield sign(f"It has been slowed for {slowed / 60:.0f} minutes in all.", "slowed_seconds")
