"""The changes that are worth trying on a setup, and the launch that each would give."""

import contextlib
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stoker.bench.trials import Phase, TrialSize
from stoker.bench.tune.search import LEAST_WORK, Setup, SetupChange, TrafficMix
from stoker.engine.info import RAM, Engine
from stoker.errors import DoesNotFitError, StokerError
from stoker.launch import tuning
from stoker.launch.config import Choice, ModelConfig, Source, draft_kinds, has_drafter
from stoker.launch.flags import NO_FLAGS, Flags, Option, read_flags, words_of
from stoker.launch.gather import plan_model
from stoker.launch.plan import LaunchPlan, as_option
from stoker.launch.preset.inputs import is_key
from stoker.launch.preset.keys import KEYS
from stoker.launch.sources import parse_extra_args, read_option, resolve
from stoker.launch.tuning import Knob, Profiles, by_knob
from stoker.launch.values import SWITCH
from stoker.models.model import Model
from stoker.scheduler.launch import PLACEHOLDER_TEMPLATE
from stoker.settings import Settings

_DECODE: tuple[Phase, ...] = ("decode", "repetition", "concurrency")
_PREFILL: tuple[Phase, ...] = ("prefill",)
_BATCHED: tuple[Phase, ...] = ("prefill", "repetition", "concurrency")
_ALL = (*_PREFILL, *_DECODE)
# The share of these phases' time that a knob's first candidate may be hoped to save. They are
# guesses, and decide only the order.
_EXPECTED_SAVINGS: dict[Knob, tuple[float, tuple[Phase, ...]]] = {
    tuning.PLACEMENT: (0.3, _ALL),
    tuning.THREADS: (0.2, ("decode",)),
    tuning.PREFILL_THREADS: (0.15, _BATCHED),
    tuning.OFFLOADING: (0.15, _PREFILL),
    tuning.DRAFT_LENGTH: (0.15, _DECODE),
    tuning.NGRAM_LENGTH: (0.2, ("repetition",)),
    tuning.MICRO_BATCH: (0.1, _PREFILL),
    tuning.FLASH_ATTENTION: (0.08, _ALL),
    tuning.SPECULATION: (0.05, _DECODE),
    tuning.REPACKING: (0.03, _ALL),
    tuning.BATCH: (0.01, _PREFILL),
}
_NEED_WEIGHTS_IN_RAM = (tuning.THREADS, tuning.PREFILL_THREADS, tuning.REPACKING, tuning.OFFLOADING)
_TOKENS_TO_SEE_DRAFTS = 48
_DEEPEST_ATTENTION = 1024


@dataclass(frozen=True)
class TuneTarget:
    """The model to tune, with the user's config for it."""

    model: Model
    config: ModelConfig
    """The model's config, resolved from all its sources."""
    settings: Settings
    server: ModelConfig
    """The server-wide config that it was resolved from."""

    @classmethod
    def of(cls, model: Model, server: ModelConfig, settings: Settings) -> "TuneTarget":
        return cls(model, resolve(server, model), settings, server)

    @property
    def stored_words(self) -> set[str]:
        """The model's own settings, each as `KEY=value` or as a flag with its values."""
        keys = {f"{key}={value}" for key, value in self.model.settings.items()}
        return keys | {" ".join(option.words) for option in self._stored_flags}

    def without_flags(self) -> "TuneTarget":
        """Opens the knobs that flags set. Other flags, such as -c, hold in every trial."""
        return self._without(tuning.KNOBS, lambda choice: choice.source is Source.FLAG)

    def without_stored(self) -> "TuneTarget":
        """Opens the knobs that the model's own settings set."""
        keys = {**self.model.settings, **self.removals(tuning.KNOBS)}
        model = replace(self.model, settings={name: value for name, value in keys.items() if value})
        return TuneTarget.of(model, self.server, self.settings)

    def without(self, knobs: Collection[Knob]) -> "TuneTarget":
        """Returns the config with these knobs open, wherever they were set."""
        return self._without(knobs, lambda choice: True)

    def removals(self, knobs: Collection[Knob]) -> dict[str, str]:
        """Returns the changes that take these knobs out of the model's own settings."""
        settings = {setting for knob in knobs for setting in knob.settings}
        stored = (name for name in self.model.settings if name in KEYS)
        edits = {name: "" for name in stored if KEYS[name].setting in settings}
        flags = self._stored_flags
        kept = [
            o for o in flags if read_option(o, Source.MODEL, self._flags).setting not in settings
        ]
        return edits if kept == flags else {**edits, "EXTRA_ARGS": shlex.join(words_of(kept))}

    def _without(
        self, knobs: Collection[Knob], applies: Callable[[Choice[Any]], bool]
    ) -> "TuneTarget":
        settings = {setting for knob in knobs for setting in knob.settings}
        config = self.config.only(lambda c: not (c.setting in settings and applies(c)))
        return replace(self, config=config)

    @property
    def _flags(self) -> Flags:
        return self.server.engine_flags or NO_FLAGS

    @property
    def _stored_flags(self) -> list[Option]:
        return parse_extra_args(self.model.settings, self._flags)


@dataclass(frozen=True)
class KnobValue:
    """A value to try, with the smallest trial in which it shows."""

    knob: Knob
    choice: Choice[Any]
    work: TrialSize


class SetupPlanner:
    """Plans each setup's launch once, and lists the changes that lead on from it."""

    def __init__(
        self, target: TuneTarget, engine: Engine, engines: Mapping[str, Engine], *, overrules: bool
    ) -> None:
        """With `overrules`, the model's own settings are a starting point, as flags always are."""
        self._target, self._engine, self._engines = target, engine, engines
        self._profiles = Profiles(target.model, target.settings)
        self._launches: dict[Setup, LaunchPlan] = {(): self._plan(target, engine, ())}
        self._fixed = (target.without_stored() if overrules else target).without_flags()
        self.default = self._plan(self._fixed, engine, ())
        """The launch with stoker's own values in place of the starting ones."""

    def launch(self, setup: Setup) -> LaunchPlan:
        """Plans the setup. Raises StokerError if it does not fit, or shrinks the context."""
        if setup not in self._launches:
            choices = [choice for change in setup for choice in change.choices]
            name = next((change.engine for change in reversed(setup) if change.engine), "")
            target = self._target.without(by_knob(choices))
            launch = self._plan(target, self._engines.get(name, self._engine), choices)
            least = min(self._launches[()].context_per_request, self.default.context_per_request)
            if name and launch.context_per_request < least:
                raise DoesNotFitError(
                    f"Its context would be {launch.context_per_request} tokens instead of {least}."
                )
            self._launches[setup] = launch
        return self._launches[setup]

    def changes(self, setup: Setup, found: Iterable[KnobValue]) -> Iterator[SetupChange]:
        """Yields resets, engines that look no weaker, knob values, and then the other engines."""
        yield from self._resets(setup)
        present = self.launch(setup).engine
        others = [e for e in self._engines.values() if e.identity != present.identity]
        others.sort(key=_rank, reverse=True)
        yield from (self._switch(e) for e in others if _rank(e) >= _rank(present))
        for candidate in found:
            change = _change_to([candidate.choice], self._users_setting(candidate.knob))
            if self._has_effect(setup, change := replace(change, work=candidate.work)):
                yield change
        yield from map(self._switch, others)

    def _resets(self, setup: Setup) -> Iterator[SetupChange]:
        """Yields changes from the user's values back to stoker's own.

        All flags are reset in one change: of two bad ones, each would hide the other's harm.
        """
        given = [k for k in tuning.KNOBS if k.is_the_users(self.launch(()).config)]
        defaults = [
            _choice_in(self.default, knob) for knob in given if not self._users_setting(knob)
        ]
        if not setup and (resets := [c for c in defaults if self._has_effect((), _change_to([c]))]):
            yield replace(_change_to(resets), is_reset=True)
        for knob in filter(self._users_setting, given):
            with contextlib.suppress(StokerError):
                automatic = self._plan(self._target.without([knob]), self._engine, ())
                change = _change_to([_choice_in(automatic, knob)], self._users_setting(knob))
                if self._has_effect(setup, change):
                    yield replace(change, is_reset=True)

    def _has_effect(self, setup: Setup, change: SetupChange) -> bool:
        """Returns False if the plan stays the same, or drops a value that does not fit."""
        try:
            launch = self.launch((*setup, change))
        except StokerError:
            return False
        is_taken = all(choice in launch.config.choices for choice in change.choices)
        return is_taken and _effect(launch) != _effect(self.launch(setup))

    def _users_setting(self, knob: Knob) -> str:
        """Returns the user's lasting setting for the knob as they wrote it, or else ""."""
        if not knob.is_the_users(self.default.config):
            return ""
        given = [c for c in self._fixed.config.settled().choices if c.setting in knob.settings]
        if key := next(filter(is_key, given), None):
            return key.reason
        return " ".join(words_of(as_option(c) for c in given if c.source > Source.TUNED))

    def _switch(self, engine: Engine) -> SetupChange:
        named = self._target.settings.engine
        conflicts_with = f"STOKER_ENGINE={named}" if named else ""
        return SetupChange(
            f"engine {engine.name}", engine=engine.name, conflicts_with=conflicts_with
        )

    def _plan(
        self, target: TuneTarget, engine: Engine, choices: Sequence[Choice[Any]]
    ) -> LaunchPlan:
        config = target.config.add(*self._profiles.load(engine).choices, *choices)
        launch = plan_model(target.model, config, engine, target.settings)
        if target.model.instructions.template:  # The GGUF's own may then be unreadable.
            return launch.putting(PLACEHOLDER_TEMPLATE)
        return launch


def _change_to(choices: Sequence[Choice[Any]], conflicts_with: str = "") -> SetupChange:
    label = " ".join(words_of(map(as_option, choices)))
    return SetupChange(label, tuple(choices), conflicts_with=conflicts_with)


def _rank(engine: Engine) -> tuple[bool, bool, int]:
    """Returns a key by which an engine that is likely to be faster sorts higher."""
    return bool(engine.devices), not engine.kernels.are_stock, len(engine.simd)


def _effect(launch: LaunchPlan) -> list[object]:
    """Returns all in a plan that tuning can change."""
    on_gpus = [device.use.weights for device in launch.devices[1:]]
    return [*(_choice_in(launch, knob) for knob in tuning.KNOBS), *on_gpus]


def candidates(
    launch: LaunchPlan, cpus: tuple[int, int], mix: TrafficMix, shares: Mapping[Phase, float]
) -> list[KnobValue]:
    """Ranks the values by the time that each may save.

    `cpus` counts the physical and the logical ones, and `shares` is each phase's part of the time.
    """
    ranked = []
    for knob, (saving, phases) in _EXPECTED_SAVINGS.items():
        if not launch.config.supports(knob.setting):
            continue
        expected = saving * sum(shares.get(phase, 0) for phase in phases)
        present = _choice_in(launch, knob)
        choices = dict.fromkeys(_tuned(knob, value) for value in _values(knob, launch, cpus))
        for index, choice in enumerate(c for c in choices if c != present and expected):
            work = _work(knob, choice, present, mix)
            ranked.append((expected / (index + 1), KnobValue(knob, choice, work)))
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: -pair[0])]


def _choice_in(launch: LaunchPlan, knob: Knob) -> Choice[Any]:
    """Returns the knob's value in effect, even if no flag gives it."""
    config = launch.config
    if knob is tuning.PLACEMENT:
        return _tuned(knob, tuple(_gpus_used(launch)) or ("none",))
    if knob is tuning.SPECULATION:
        return _tuned(knob, config.draft_kinds or ("none",))
    if knob is tuning.PREFILL_THREADS and not config.has(knob.setting):
        return _tuned(knob, config.threads)
    return _tuned(knob, config.get(knob.setting))


def _tuned(knob: Knob, value: object) -> Choice[Any]:
    return Choice(
        knob.setting, value, Source.TUNED, flag="" if knob.setting.type is SWITCH else knob.flag
    )


def _values(knob: Knob, launch: LaunchPlan, cpus: tuple[int, int]) -> Iterable[object]:
    config, (cores, logical) = launch.config, cpus
    has_gpu, kinds = bool(_gpus_used(launch)), draft_kinds(config)
    fewer = [count for count in (cores * 3 // 4, cores // 2, cores - 1) if count]
    if knob in _NEED_WEIGHTS_IN_RAM and not _computes_on_cpu(launch):
        return ()
    if knob in (tuning.MICRO_BATCH, tuning.BATCH) and config.embeds:
        return ()
    if knob is tuning.FLASH_ATTENTION and not (has_gpu or launch.engine.kernels.are_stock):
        return ("auto",)  # stoker's kernels gain most at depths that a trial does not reach.
    flash = read_flags(launch.engine.help).get("--flash-attn")
    values: dict[Knob, Iterable[object]] = {
        tuning.THREADS: (cores, *fewer, logical),
        tuning.PREFILL_THREADS: (cores, logical, *fewer[:2]),
        tuning.PLACEMENT: _gpu_sets(launch),
        tuning.OFFLOADING: (True, False) if has_gpu else (),
        tuning.REPACKING: (True, False),
        tuning.FLASH_ATTENTION: ("auto", "off") if flash and "auto" in flash.hint else (),
        tuning.MICRO_BATCH: (512, 1024, 2048, 256) if has_gpu else (512, 256, 128, 1024),
        tuning.BATCH: (2048, 4096 if has_gpu else 512),
        tuning.SPECULATION: (("draft-mtp", "ngram-simple"), ("ngram-simple",), ("none",)),
        tuning.NGRAM_LENGTH: (15, 31, 11, 7) if "ngram-simple" in kinds else (),
        tuning.DRAFT_LENGTH: (3, 2, 5, 8) if has_drafter(config) else (),
    }
    return values[knob]


def _gpu_sets(launch: LaunchPlan) -> Iterator[tuple[str, ...]]:
    gpus = [device.name for device in launch.devices if device.name != RAM]
    if len(gpus) > 1:
        yield from zip(gpus)
        yield tuple(gpus)
    if launch.engine.devices and (not gpus or _computes_on_cpu(launch)):
        yield ("none",)


def _gpus_used(launch: LaunchPlan) -> list[str]:
    """Returns the GPUs with weights. One that shares the system's memory is no planned device."""
    config = launch.config
    if config.devices == ("none",) or not (
        config.has(ModelConfig.gpu_layers) and config.gpu_layers
    ):
        return []
    own = [device.name for device in launch.devices if device.name != RAM and device.use.weights]
    return own or list(config.devices) or [device.id for device in launch.engine.devices]


def _computes_on_cpu(launch: LaunchPlan) -> bool:
    is_split = any(note.code == "partial-offload" for note in launch.notes)
    return is_split or not _gpus_used(launch)


def _work(knob: Knob, choice: Choice[Any], present: Choice[Any], mix: TrafficMix) -> TrialSize:
    """Returns the smallest trial in which the change of value shows."""
    if knob in (tuning.MICRO_BATCH, tuning.BATCH):
        smaller, larger = sorted((choice.value, present.value))
        return replace(LEAST_WORK, prompt_tokens=min(larger, 2 * smaller))
    if knob is tuning.FLASH_ATTENTION:  # What it saves grows with the context.
        return replace(LEAST_WORK, prompt_tokens=min(round(mix.depth), _DEEPEST_ATTENTION))
    if knob in (tuning.SPECULATION, tuning.NGRAM_LENGTH, tuning.DRAFT_LENGTH):
        return replace(LEAST_WORK, reply_tokens=_TOKENS_TO_SEE_DRAFTS)
    return LEAST_WORK
