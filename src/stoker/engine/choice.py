"""The stored choice of an engine, with those that came before it."""

from dataclasses import dataclass
from pathlib import Path

from stoker.files import load_record, save_record

EMBEDDED = "embedded"
_FORMAT = 1
_REMEMBERED = 20


@dataclass(frozen=True)
class Choice:
    name: str = EMBEDDED
    earlier: tuple[str, ...] = ()
    """The latest first."""

    @classmethod
    def load(cls, path: Path) -> "Choice":
        return load_record(path, cls, _FORMAT) or cls()

    def save(self, path: Path) -> None:
        save_record(path, self, _FORMAT)

    def followed_by(self, name: str) -> "Choice":
        return self if name == self.name else Choice(name, (self.name, *self.earlier)[:_REMEMBERED])

    def undone(self) -> list["Choice"]:
        """What going back one step leads to, then two steps, and so on."""
        steps = (Choice(name, self.earlier[n + 1 :]) for n, name in enumerate(self.earlier))
        return [step for step in steps if step.name != self.name]
