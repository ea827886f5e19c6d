"""Keeps each model's tally. It belongs to the event loop's thread."""

import time

from stoker.facts.activity import Activity
from stoker.facts.model import Model
from stoker.runtime.recording.history import STEP_SECONDS
from stoker.runtime.recording.tally import Tally

MOST_MODELS = 100


class Recorder:
    def __init__(self) -> None:
        self.unnamed = Tally("")
        """For the requests that named no model, or one that is not there."""
        self._tallies: dict[str, Tally] = {}
        """The one that was used last comes last."""

    @property
    def tallies(self) -> list[Tally]:
        return list(self._tallies.values())

    def of(self, model: Model) -> Tally:
        name = model.listed_name
        tally = self._tallies.pop(name, None) or Tally(name)
        if len(self._tallies) >= MOST_MODELS:
            self._forget_one()
        self._tallies[name] = tally
        return tally

    def count_finding(self, model: Model, code: str) -> None:
        self.of(model).findings[code] += 1

    def activity(self) -> Activity:
        now = time.monotonic()
        models = (self._tallies[name].history.activity(name, now) for name in sorted(self._tallies))
        return Activity(STEP_SECONDS, [model for model in models if model])

    def _forget_one(self) -> None:
        idle = (t for t in self.tallies if not (t.history.running or t.history.waiting))
        if oldest := next(idle, None):
            del self._tallies[oldest.name]
