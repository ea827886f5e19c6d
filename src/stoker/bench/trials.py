"""Starts an engine as planned, times fixed work on it, and stops it again.

A trial talks to the engine itself, so it leaves no traffic record and no snapshot. Only one engine
runs at a time: two need not fit, and a pair then includes what differs from launch to launch.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec

from stoker.bench.probes import Sample, Work, take_sample
from stoker.engine.log import EngineLog
from stoker.engine.process import EngineProcess
from stoker.errors import EngineError
from stoker.launch.plan import LaunchPlan

Rival = TypeVar("Rival")
Result = TypeVar("Result")


class TrialTimeoutError(EngineError):
    """The engine hangs, or is too slow for the time that it was given."""


async def run_trial(
    launch: LaunchPlan, work: Work, logs: Path, *, seconds: float, seed: int = 0
) -> Sample:
    """Raises EngineError if the engine fails. `seconds` includes the load.

    Trials with equal seeds get equal prompts. No engine is left, even when this is cancelled.
    """
    # In a folder of their own, so that they do not push out the logs of real launches.
    process = EngineProcess(launch.command, launch.env, EngineLog(logs / "trials"))
    try:
        async with asyncio.timeout(seconds):
            await process.wait_until_ready(seconds)
            return await take_sample(process.session, launch, work, seed)
    except TimeoutError:
        raise TrialTimeoutError(f"The engine did not finish within {seconds:.0f} s.") from None
    except (aiohttp.ClientError, msgspec.DecodeError, UnicodeDecodeError) as error:
        if process.has_exited:
            raise EngineError(process.describe_exit()) from error
        raise EngineError(
            f"The engine gave no usable reply ({error}). Its log is {process.log.path}"
        ) from error
    finally:
        await process.stop()


async def paired_rounds(
    ours: Rival, theirs: Rival, measure: Callable[[Rival, int], Awaitable[Result]], rounds: int
) -> AsyncGenerator[tuple[Result, Result], None]:
    """Ours and theirs, taking turns to go first so that drift favours neither.

    `measure` also gets the round's number, for a seed.
    """
    for number in range(rounds):
        if number % 2:
            second = await measure(theirs, number)
            yield await measure(ours, number), second
        else:
            yield await measure(ours, number), await measure(theirs, number)
