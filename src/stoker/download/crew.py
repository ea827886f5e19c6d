"""Threads that wait on the network, so that their caller can report progress and leave at once."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Self

_TICK_SECONDS = 0.1


class DismissedError(Exception):
    """Ends a job whose result nobody waits for any more."""


class Crew:
    """The threads are never joined: one that is blocked on a socket ends at its next `pause`."""

    def __init__(self) -> None:
        self._dismissed = threading.Event()
        self._started: list[threading.Thread] = []
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._dismissed.set()

    def start(self, job: Callable[[], None]) -> None:
        """A job may start others."""
        thread = threading.Thread(target=self._run, args=(job,), daemon=True)
        self._started.append(thread)
        thread.start()

    def wait(self, tick: Callable[[], None]) -> None:
        """Calls `tick` in this thread until every job has ended, or one has failed."""
        ended = 0
        while ended < len(self._started):
            try:
                failure = self._outcomes.get(timeout=_TICK_SECONDS)
            except Empty:
                tick()
                continue
            if failure:
                raise failure
            ended += 1

    def pause(self, seconds: float = 0) -> None:
        if self._dismissed.wait(seconds):
            raise DismissedError

    def _run(self, job: Callable[[], None]) -> None:
        try:
            job()
        except BaseException as error:
            self._outcomes.put(error)
        else:
            self._outcomes.put(None)
