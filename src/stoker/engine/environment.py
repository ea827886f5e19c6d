"""What an engine inherits of stoker's environment."""

from collections.abc import Mapping

KERNEL_LIBRARY = "STOKER_KERNEL_LIBRARY"
"""Names the kernels that an engine is to load. It is no setting: only a plan or a probe sets it."""
# They would override the plan, or hand the engine stoker's own keys.
_SCRUBBED_PREFIXES = (
    *("LLAMA_ARG_", "LLAMA_API_KEY", "LLAMA_SERVER_", "STOKER_API_KEY"),
    KERNEL_LIBRARY,
)
_TUNABLES = "GLIBC_TUNABLES"
# Much of a load on a CPU is page faults in the cache and the repacked weights. With this, glibc
# 2.35 and later asks for huge pages, which most distributions give only on request.
_HUGE_PAGES = "glibc.malloc.hugetlb"


def inherited(environ: Mapping[str, str]) -> dict[str, str]:
    kept = {k: v for k, v in environ.items() if not k.startswith(_SCRUBBED_PREFIXES)}
    tunables = kept.get(_TUNABLES, "")
    if _HUGE_PAGES not in tunables:
        kept[_TUNABLES] = f"{tunables}:{_HUGE_PAGES}=1".removeprefix(":")
    return kept
