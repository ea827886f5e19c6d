"""The last plan of each recent variant, against which the loaded launches are compared."""

import asyncio
from collections.abc import Sequence

from stoker.runtime.instance import Instance
from stoker.runtime.launch import Launch
from stoker.runtime.launcher import Launcher
from stoker.runtime.order import Order

_REMEMBERED = 64


class Plans:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._last: dict[tuple[str, bool, str], Launch] = {}
        self._making: dict[tuple[str, int, int, str], asyncio.Future[Launch]] = {}

    def last(self, order: Order) -> Launch | None:
        return self._last.get(_key(order))

    def make_now(self, order: Order) -> Launch:
        return self._remember(self._launcher.prepare(order, ()))

    async def make(self, order: Order, loaded: Sequence[Instance]) -> Launch:
        """Off the event loop, and once for all who ask at the same time."""
        key = (order.variant, order.context, order.least_context, order.probabilities)
        if key not in self._making:
            loop = asyncio.get_running_loop()
            work = loop.run_in_executor(None, self._launcher.prepare, order, loaded)
            self._making[key] = work
            work.add_done_callback(lambda _: self._making.pop(key))
        return self._remember(await asyncio.shield(self._making[key]))

    def _remember(self, launch: Launch) -> Launch:
        self._last.pop(_key(launch.order), None)
        self._last[_key(launch.order)] = launch
        if len(self._last) > _REMEMBERED:
            del self._last[next(iter(self._last))]
        return launch


def _key(order: Order) -> tuple[str, bool, str]:
    """Only the plan of an automatic context knows how far that can grow."""
    return order.variant, bool(order.context), order.probabilities
