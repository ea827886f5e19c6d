from stoker.errors import InputError


class TemplateError(InputError):
    """A template that cannot be read or run. `line` counts from 1 within the template."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"template line {line}: {reason}")
        self.line = line
        self.reason = reason


class ActionError(Exception):
    """Raised where the line is not known; whoever knows it makes a `TemplateError`."""
