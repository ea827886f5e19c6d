"""A driver frees an engine's GPU memory some time after its exit; a plan made sooner lacks it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from stoker.hardware import nvidia

_ENOUGH = 0.75
_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 5


def _free_bytes() -> int:
    return sum(gpu.free_bytes for gpu in nvidia.query())


@contextlib.asynccontextmanager
async def returned(held: int, free_bytes: Callable[[], int] = _free_bytes) -> AsyncIterator[None]:
    """Around the stopping of an engine that holds this many bytes on NVIDIA cards."""
    before = await asyncio.to_thread(free_bytes) if held else 0
    yield
    if not before:
        return
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while await asyncio.to_thread(free_bytes) - before < _ENOUGH * held:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
