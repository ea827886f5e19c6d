"""A key's limits on rate and concurrency. Each server counts for itself."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.server.errors import QuotaError
from stoker.server.keys import KeyOwner
from stoker.server.services import HOLDER

_MINUTE = 60


@dataclass
class _Use:
    running: int = 0
    starts: deque[float] = field(default_factory=deque)
    """Within the last minute."""


class Quotas:
    def __init__(self) -> None:
        self._uses = defaultdict[str, _Use](_Use)

    @contextmanager
    def counted(self, holder: KeyOwner, now: float) -> Iterator[None]:
        """A request that this refuses does not count."""
        use = self._uses[holder.owner]
        while use.starts and use.starts[0] <= now - _MINUTE:
            use.starts.popleft()
        if holder.rate and len(use.starts) >= holder.rate:
            wait = math.ceil(use.starts[-holder.rate] + _MINUTE - now)
            raise QuotaError(
                f"This key's rate limit is {holder.rate} a minute. Try again in {wait} s.", wait
            )
        if holder.concurrency and use.running >= holder.concurrency:
            raise QuotaError(
                f"This key's concurrency limit is {holder.concurrency}. Try again when one of its "
                "requests has ended.",
                1,
            )
        if holder.rate:
            use.starts.append(now)
        use.running += 1
        try:
            yield
        finally:
            use.running -= 1


QUOTAS = web.AppKey("quotas", Quotas)


def counted(request: web.Request) -> AbstractContextManager[None]:
    return request.app[QUOTAS].counted(request[HOLDER], time.monotonic())


@web.middleware
async def count_work(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Looks at the server's state are free, since pages and scrapers poll."""
    if request.method in ("GET", "HEAD"):
        return await handler(request)
    with counted(request):
        return await handler(request)
