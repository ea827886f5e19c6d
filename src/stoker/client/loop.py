"""An event loop on a thread of its own, for callers that block.

They may be in any thread, and may have a running loop themselves, as a notebook does.
"""

import asyncio
import atexit
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any, ParamSpec, TypeVar

from stoker.errors import StokerError

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_CLOSED = "The model is closed, or belongs to another process. Call stoker.load again."


class LoopThread:
    """Runs coroutines until it is closed, which happens at the latest when Python exits."""

    def __init__(self) -> None:
        self.cleanup = AsyncExitStack()
        """It is unwound on the loop, once every coroutine has ended."""
        self._calls: set[asyncio.Task[Any]] = set()
        self._stopping = asyncio.Event()
        self._is_open = True
        self._lock = threading.RLock()
        started = Future[asyncio.AbstractEventLoop]()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._main(started)), name="stoker", daemon=True
        )
        self._thread.start()
        self._loop = started.result()
        atexit.register(self.close)

    def submit(self, coro: Coroutine[Any, Any, Result]) -> Future[Result]:
        with self._lock:
            if not (self._is_open and self._thread.is_alive()):
                coro.close()
                raise StokerError(_CLOSED)
            return asyncio.run_coroutine_threadsafe(self._tracked(coro), self._loop)

    def run(self, coro: Coroutine[Any, Any, Result]) -> Result:
        return self.wait(self.submit(coro))

    def wait(self, future: Future[Result]) -> Result:
        """Returns the result. Ctrl-C cancels the coroutine."""
        try:
            return future.result()
        except CancelledError:
            raise StokerError(_CLOSED) from None
        finally:
            future.cancel()

    def stop(self) -> None:
        """Begins to close. It never waits, so the garbage collector may call it in any thread."""
        with self._lock:
            if self._is_open and self._thread.is_alive():
                self._is_open = False
                self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        self.stop()
        self._thread.join()

    async def _main(self, started: Future[asyncio.AbstractEventLoop]) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(_LastingExecutor())
        started.set_result(loop)
        async with self.cleanup:
            await self._stopping.wait()
            for call in self._calls:
                if not call.cancelling():  # A second cancellation would cut its cleanup short.
                    call.cancel()
            await asyncio.gather(*self._calls, return_exceptions=True)
        atexit.unregister(self.close)

    async def _tracked(self, coro: Coroutine[Any, Any, Result]) -> Result:
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        try:
            return await coro
        finally:
            self._calls.remove(task)


class _LastingExecutor(ThreadPoolExecutor):
    """Python shuts thread pools down before `atexit`, where a server still has work for one."""

    def submit(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        try:
            return super().submit(fn, *args, **kwargs)
        except RuntimeError:
            done = Future[Result]()
            done.set_result(fn(*args, **kwargs))
            return done
