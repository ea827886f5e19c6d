"""How a request can fail, and which failures earn another try."""

import http.client
import re
import time
from collections.abc import Callable
from email.message import Message
from typing import TypeVar

from stoker.errors import StokerError

Result = TypeVar("Result")

RETRY_DELAYS = (0.2, 0.5, 1.0, 2.0, 4.0, 8.0)
"""Seconds before each further try. A try that gets further than any before starts them again."""
_LONGEST_RETRY_AFTER = 60
_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_EXPIRED_SIGNATURE_STATUSES = frozenset({400, 401, 403, 410})


class RequestError(StokerError):
    may_pass = True
    wait_seconds = 0
    """What the server asked for."""


class NetworkError(RequestError):
    """The server could not be reached, or stopped answering."""

    def __init__(self, url: str, cause: object) -> None:
        self.fault = f"Cannot reach {public(url)}: {getattr(cause, 'strerror', None) or cause}"
        super().__init__(f"{self.fault}. Check the network and any HTTPS_PROXY, then try again.")


class UnreachableError(NetworkError):
    """Nothing listens at the address, no route leads there, or the name is unknown."""


class TlsError(NetworkError):
    may_pass = False


class StatusError(RequestError):
    def __init__(
        self, url: str, status: int, headers: Message, body: bytes, *, is_relayed: bool
    ) -> None:
        self.status = status
        self.headers = headers
        self.body = body
        """Its start only."""
        self.is_relayed = is_relayed
        """The answer is from another host, which a redirect led to."""
        # Asking the first host again brings a newly signed address.
        self.may_pass = status in _TRANSIENT_STATUSES or (
            is_relayed and status in _EXPIRED_SIGNATURE_STATUSES
        )
        if (seconds := headers.get("Retry-After", "").strip()).isdecimal():
            self.wait_seconds = min(int(seconds[:9]), _LONGEST_RETRY_AFTER)
        reason = http.client.responses.get(status, "Error")
        step = "Try again later." if self.may_pass else "Check the address."
        super().__init__(f"{public(url)} answered {status} {reason}. {step}")


def with_retries(
    attempt: Callable[[], Result],
    progress: Callable[[], int] | None = None,
    pause: Callable[[float], object] = time.sleep,
) -> Result:
    """Only a transfer, which has `progress` to lose, waits for an absent server to come back."""
    measure = progress or (lambda: 0)
    failures, furthest = 0, measure()
    while True:
        try:
            return attempt()
        except RequestError as error:
            if measure() > furthest:
                failures, furthest = 0, measure()
            is_absent = isinstance(error, UnreachableError) and progress is None
            if is_absent or not error.may_pass or failures == len(RETRY_DELAYS):
                raise
            pause(max(RETRY_DELAYS[failures], error.wait_seconds))
        failures += 1


def public(url: str) -> str:
    """Without a login, and without the query, which can hold a signature."""
    return re.sub(r"^((?:\w+://)?)[^/]*@", r"\1", url).partition("?")[0]
