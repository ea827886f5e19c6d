"""Who asks, for which model, and where the request's figures and reports go."""

import logging
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from urllib.parse import quote

from stoker.errors import InputError
from stoker.inference.media import MediaSources
from stoker.kvcache.callers import Caller
from stoker.launch.config import ModelConfig
from stoker.models.model import Model
from stoker.scheduler.launch import LoadOptions
from stoker.scheduler.lease import Lease
from stoker.scheduler.runtime import Runtime
from stoker.settings import Settings
from stoker.telemetry.requests import RequestRecord

log = logging.getLogger("stoker")
_MOST_IGNORED = 32
_LONGEST_IGNORED = 64


@dataclass(frozen=True)
class Call:
    """One call of the API, apart from what it asks the model."""

    runtime: Runtime
    settings: Settings
    media: MediaSources
    route: str
    """For the log only."""
    caller: Caller
    record: RequestRecord
    may_set_keep_alive: bool
    """Whether the caller may unload or pin a model, which affects everybody."""
    may_wait: bool
    """False if the model is not loaded, and this request may not load it."""
    ignored: list[str]
    """Collects the names of what the request asked for and did not get."""
    model: Model
    options: LoadOptions = field(default_factory=LoadOptions)

    @cached_property
    def config(self) -> ModelConfig:
        return self.runtime.request_for(self.model, self.options).config

    def lease(self, slots: int = 1) -> AbstractAsyncContextManager[Lease]:
        """Waits for the model, and reports the options that have no effect on it."""
        if not self.may_wait:
            raise InputError(
                f"{self.model.name} is not loaded. Load it with POST /models/load, or add "
                "?autoload=true to the request."
            )
        options = self.options
        for name in options.overruled_in(self.config):
            self.ignore(name)
        if options.keep_alive is not None and not self.may_set_keep_alive:
            options = replace(options, keep_alive=None)
            self.ignore("keep_alive")
        return self.runtime.acquire(
            self.model, options, caller=self.caller, record=self.record, slots=slots
        )

    def ignore(self, name: str) -> None:
        """Reports a field as ignored. The name may be the caller's own text, so it is bounded."""
        shown = quote(name[:_LONGEST_IGNORED], safe="", errors="replace")[:_LONGEST_IGNORED]
        if shown not in self.ignored and len(self.ignored) < _MOST_IGNORED:
            self.ignored.append(shown)

    def report_truncated(self, tokens: int) -> None:
        """Must come before the reply begins, since a header carries the count."""
        self.record.truncated_tokens += tokens
        log.warning(
            "%s: dropped %d tokens of the input to %s to fit the context. "
            "Raise num_ctx to keep more.",
            self.model.name,
            tokens,
            self.route,
        )
