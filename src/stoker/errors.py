"""Failures that a person can act on. Each message names the cause, then the next step."""


class StokerError(Exception):
    """An expected failure: shown as a message, never as a traceback."""

    exit_status = 1


class InputError(StokerError):
    """Wrong usage or unreadable input."""

    exit_status = 2


class NotFoundError(StokerError):
    """No model, engine or chat has that name."""


class EngineError(StokerError):
    """An engine could not be built, started or reached."""


class DoesNotFitError(StokerError):
    """The model needs more memory than the machine has; the message gives settings that fit."""


class UnavailableError(StokerError):
    """The server cannot take the request now; the same request may succeed later."""


class QueueFullError(UnavailableError):
    """As many requests wait as may."""


class ServerError(StokerError):
    """The server refused a request, or broke off its reply."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = ""
        """What stoker's X-Stoker-Error header calls the refusal, such as `no-thinking`."""


class ContextFullError(ServerError):
    """The prompt is longer than the model's context."""
