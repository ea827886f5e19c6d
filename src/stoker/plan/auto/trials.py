"""One context size, with everything else chosen to suit it, and the memory that this takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import attrgetter

from stoker.facts.launch import LaunchFacts, Option, Plan
from stoker.facts.memory import DeviceUse, Use
from stoker.plan.auto import serving
from stoker.plan.auto.budget import Budget
from stoker.plan.auto.placement import Placer, allowed_cards
from stoker.plan.auto.reading import read_load, read_margins
from stoker.plan.choices import Choices
from stoker.plan.flags import read_flags
from stoker.plan.memory.caches import Context
from stoker.plan.memory.estimate import Anatomy, Estimate, Load, Placement

Planner = Callable[[int, tuple[Option, ...]], Plan]
"""The user's own plan, given a context for when they name none, and flags to add to theirs."""


@dataclass(frozen=True)
class Trial:
    plan: Plan
    """The user's, for its variables and notes."""
    choices: Choices
    estimate: Estimate
    placement: Placement
    budget: Budget
    uses: dict[str, Use]
    is_spilled: bool
    """Whether weights left the GPU that the user had not sent away."""
    is_cramped: bool
    """Whether slots or the micro-batch were given up for it."""

    @property
    def context(self) -> Context:
        return self.estimate.load.context

    @property
    def devices(self) -> tuple[DeviceUse, ...]:
        return self.budget.devices(self.uses)

    @property
    def fits(self) -> bool:
        return not self.budget.shortages(self.uses)


class Trials:
    def __init__(self, facts: LaunchFacts, planner: Planner) -> None:
        self.facts = facts
        self.model = Anatomy(facts.header, facts.engine)
        self.has_experts = any(self.model.weights(Load(Context(1))).experts)
        self._draft = Anatomy(facts.draft, facts.engine) if facts.draft else None
        self._planner = planner
        self._made: dict[tuple[int, tuple[Option, ...]], Trial] = {}

    def at(self, context: int, *flags: Option) -> Trial:
        """`context` counts only if neither the user nor `flags` name one."""
        if (context, flags) not in self._made:
            self._made[context, flags] = self.best(self._planner(context, flags))
        return self._made[context, flags]

    def estimate(self, load: Load) -> Estimate:
        return Estimate(self.model, load, self.facts.projector, self._draft)

    def best(self, plan: Plan) -> Trial:
        """Slots and micro-batch yield to keep a dense model on its GPU, or any model in memory."""
        basics = serving.choose_basics(
            Choices(plan.options, read_flags(self.facts.engine.help)), self.facts
        )
        attempt = cache(partial(self._try, plan, basics))
        best, leanest = serving.COMFORTS[0], serving.COMFORTS[-1]
        for is_good in (self._is_unhurt, attrgetter("fits")):
            if is_good(attempt(best)) or is_good(attempt(leanest)):
                return next(filter(is_good, map(attempt, serving.COMFORTS)))
        return attempt(best)

    def _is_unhurt(self, trial: Trial) -> bool:
        return trial.fits and (self.has_experts or not trial.is_spilled)

    def _try(self, plan: Plan, choices: Choices, comfort: serving.Comfort) -> Trial:
        facts = self.facts
        choices = serving.choose_slots(choices, facts.header, comfort)
        choices, notes = serving.choose_batches(choices, facts, comfort)
        load = read_load(choices, facts.header.context_length)
        # Mapping may double repacked weights, so it must not cost context: it is decided last.
        estimate = self.estimate(replace(load, is_mapped=load.is_mapped and not may_unmap(choices)))
        budget = Budget.of(facts.machine, read_margins(choices))
        placer = Placer(choices, estimate, budget, allowed_cards(choices, facts.machine.cards))
        placement, wished = placer.place(), placer.wished
        is_spilled = bool(wished.gpus) and (
            placement.layers < wished.layers or placement.cpu_experts > wished.cpu_experts
        )
        return Trial(
            replace(plan, notes=(*plan.notes, *notes)),
            choices,
            estimate,
            placement,
            budget,
            estimate.use(placement),
            is_spilled,
            is_cramped=comfort != serving.COMFORTS[0],
        )


def may_unmap(choices: Choices) -> bool:
    can = "--load-mode" in choices.flags or "--no-mmap" in choices.flags
    return (
        can
        and choices.is_open("--load-mode")
        and not any(map(choices.get, ("--no-mmap", "--mlock")))
    )
