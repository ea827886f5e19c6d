"""Lines that take back what an earlier one said."""

from stoker.doctor.patterns.log import Log, Match, Rows
from stoker.doctor.patterns.probes import probes

ROWS = Rows()


@ROWS.reads(
    r"retrying without pipeline parallelism",
    r"did not fit, applying backoff",
    r"and retrying once",
    r"retrying with projector CPU offload",
)
def _retries(log: Log, match: Match) -> None:
    """If the retry fails too, the log says so again."""
    log.run.forget("out-of-vram", "out-of-ram", "out-of-some-memory", "failure")


@ROWS.reads(r"Nvidia GPU detected")
def _next_library_works(log: Log, match: Match) -> None:
    """Ollama tries each copy of the driver's library that it finds, and WSL often has two."""
    for code in ("driver-library-mismatch", "gpu-not-visible", "start-failed"):
        log.run.forget(*probes(code, "nvidia"))


@ROWS.reads(r"Failed to allocate pinned memory\.$")
def _does_without_pinning(log: Log, match: Match) -> None:
    """Vulkan's error follows on the next line, and ordinary memory is used instead."""
    log.follower = _drop_allocation_error


def _drop_allocation_error(log: Log) -> None:
    if "ErrorOutOf" in log.text:
        log.text = ""


@ROWS.reads(
    r"License Status\s*: Licensed",
    r"License acquired successfully",
    r"vGPU license state: Licensed",
)
def _licensed(log: Log, match: Match) -> None:
    log.run.forget("vgpu-unlicensed")
    log.note("licensed")
