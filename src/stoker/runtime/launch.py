"""A model with its plan, ready to be started, and when one launch can serve for another."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from stoker.facts.launch import LaunchPlan, Option
from stoker.facts.machine import is_remote
from stoker.facts.memory import RAM, DeviceUse
from stoker.facts.model import Model
from stoker.plan.speculating import is_drafting
from stoker.runtime.order import Order

_CONTEXT = ("-c", "--ctx-size")
_UNASKED = ("auto", "tuned", "stoker")
PLACEHOLDER_TEMPLATE = Option("--chat-template", ("chatml",), "stoker", "the GGUF's is unreadable")


@dataclass(frozen=True)
class Launch:
    order: Order
    planned: LaunchPlan
    most_models: int | None = None

    @property
    def model(self) -> Model:
        return self.order.model

    @property
    def key(self) -> str:
        return f"{self.order.variant} {self.planned.context} {self.drafts}"

    @cached_property
    def drafts(self) -> bool:
        return is_drafting(self.planned)

    @property
    def needs(self) -> Mapping[str, int]:
        """Never above the capacity: the user may have forced a model that does not fit."""
        memory = {d.name: min(d.use.total, d.capacity) for d in self._own_devices}
        return {"models": 1} | memory | self._workers

    def needs_when_holding(self, resident_bytes: int) -> Mapping[str, int]:
        ram = min(max(self.needs[RAM], resident_bytes), self.capacity[RAM])
        return {**self.needs, RAM: ram}

    @property
    def capacity(self) -> Mapping[str, int]:
        memory = {d.name: d.capacity for d in self._own_devices}
        return {"models": self.most_models or 2**31} | memory | self._workers

    @property
    def _own_devices(self) -> list[DeviceUse]:
        return [device for device in self.planned.devices if not is_remote(device.name)]

    @property
    def _workers(self) -> dict[str, int]:
        """An RPC worker serves one engine at a time, however much room it has left."""
        return dict.fromkeys(self.planned.workers, 1)

    def without_jinja(self) -> "Launch":
        """The engine does not start without a template that it can parse, even an unused one."""
        plan = self.planned.plan
        plan = replace(plan, options=(*plan.options, PLACEHOLDER_TEMPLATE))
        return replace(self, planned=replace(self.planned, plan=plan))

    def can_stand_in_for(self, other: "Launch", context: int) -> bool:
        """Each has all that the other was asked for, and this one `context` for a request."""
        ours, theirs = self.planned.plan, other.planned.plan
        if self.planned.request_context < context:
            return False
        if self.order.variant == other.order.variant:
            # One that gave up its drafts serves all, so that mixed requests cause one reload.
            return other.drafts or not self.drafts
        return (
            self.model.identity == other.model.identity
            and self.model.instructions.renderer == other.model.instructions.renderer
            and ours.env == theirs.env
            and self.drafts == other.drafts
            and _asked(ours.options) <= _words(theirs.options)
            and _asked(theirs.options) <= _words(ours.options)
        )

    def replaces(self, other: "Launch") -> bool:
        """A model is loaded once, and no launch is kept beside one that can serve for it."""
        is_same_model = self.order.base == other.order.base
        return is_same_model or self.can_stand_in_for(other, other.planned.request_context)


def _words(options: tuple[Option, ...]) -> set[tuple[str, ...]]:
    return {(option.flag, *option.values) for option in options}


def _asked(options: tuple[Option, ...]) -> set[tuple[str, ...]]:
    chosen = (o for o in options if o.source not in _UNASKED and o.flag not in _CONTEXT)
    return _words(tuple(chosen))
