"""The state of a log that is being read: its runs so far, and what the next lines may need."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from stoker.doctor.findings import Evidence
from stoker.doctor.run import MOST_QUOTES, Card, Run, Seen

T = TypeVar("T")
Match = re.Match[str]
Handler = Callable[["Log", Match], None]

_LONGEST_QUOTE = 600
_MOST_CARDS = 64
_RECENT_RUNS = 200
_EARLIER_RUNS = 500


@dataclass(slots=True)
class Log:
    run: Run
    number: int = 0
    text: str = ""
    heading: str = ""
    """The section of `nvidia-smi -q` that is open."""
    follower: Callable[["Log"], None] | None = None
    """Reads the next line, which means nothing without this one. It may empty `text` to drop it."""
    prompt_tokens: int = 0
    """Of the last prompt whose size and reused part are both known."""
    new_tokens: int = 0
    """Of the prompt that is being processed."""
    reused: int | None = None
    held_tokens: int = 0
    """Of the last finished request, with its answer."""
    evaluated: tuple[int, int] = (0, 0)
    """The tokens of the last timed request: of its prompt, and of its answer."""
    is_counted: bool = False
    """Whether the lines so far have shown how much of this request's prompt was reused."""
    load_began: float | None = None
    first_progress: tuple[float, float] | None = None
    """When a load first told how far it had come, and the share that it told."""
    _postponed: dict[Handler, tuple[int, Match]] = field(default_factory=dict)
    _recent: list[Run] = field(default_factory=list)
    _earlier: dict[object, Run] = field(default_factory=dict)

    def quote(self, match: Match | None = None) -> Evidence:
        is_late = match is not None and match.start() > _LONGEST_QUOTE // 2
        start = match.start() - 100 if match and is_late and len(self.text) > _LONGEST_QUOTE else 0
        return Evidence(self.run.file, self.number, self.text[start : start + _LONGEST_QUOTE])

    def seen(self, value: T) -> Seen[T]:
        return Seen(value, Evidence(self.run.file, self.number, self.text[:_LONGEST_QUOTE]))

    def note(self, meaning: str, match: Match | None = None, **values: str) -> None:
        message = self.run.messages.get(meaning)
        if message and len(message.quotes) >= MOST_QUOTES and not values:
            message.count += 1
        else:
            self.run.note(meaning, self.quote(match), **values)

    def postpone(self, handler: Handler, match: Match) -> None:
        """For a line that may come a million times: only a run's last one is handled."""
        self._postponed[handler] = self.number, match

    def _catch_up(self) -> None:
        place = self.number, self.text
        for handler, (number, match) in self._postponed.items():
            self.number, self.text = number, match.string
            handler(self, match)
        self.number, self.text = place
        self._postponed.clear()

    def next_card(self) -> Card:
        cards = self.run.cards
        if len(cards) >= _MOST_CARDS:  # Of a long watch, the samples that show a slowdown are kept.
            cards.pop(next((index for index, card in enumerate(cards) if not card.slowdowns), -1))
        cards.append(Card())
        return cards[-1]

    def open_run(self) -> None:
        """For a line that comes early in a load: if this run is past that, another has begun."""
        if self.run.says("loading", "ready", "failure") and not self.run.says("discovering"):
            self.next_run()

    def next_run(self) -> None:
        self._catch_up()
        old = self.run
        self._recent.append(old)
        self.run = Run(old.file, version=old.version, gpus=old.gpus.copy(), cores=old.cores)
        self.prompt_tokens = self.new_tokens = self.held_tokens = 0
        self.reused = self.load_began = self.first_progress = None
        if len(self._recent) > _RECENT_RUNS:  # Memory is bounded: one run of each kind is kept.
            oldest = self._recent.pop(0)
            if len(self._earlier) < _EARLIER_RUNS:
                self._earlier.setdefault(_kind(oldest), oldest)

    def runs(self) -> list[Run]:
        self._catch_up()
        return [*self._earlier.values(), *self._recent, self.run]


def _kind(run: Run) -> object:
    facts = (run.layers, run.planned_layers, run.splits, run.simd, run.backends, run.threads)
    return (
        frozenset(run.messages),
        tuple(fact and fact.value for fact in facts),
        tuple(gpu.name for gpu in run.used_gpus),
        tuple(bool(card.slowdowns) for card in run.cards),
        run.load_seconds and run.load_seconds.value // 60,
    )


class Rows(list[tuple[str, Handler]]):
    def reads(self, *patterns: str) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.extend((pattern, handler) for pattern in patterns)
            return handler

        return register
