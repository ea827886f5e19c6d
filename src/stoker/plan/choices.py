"""Options by the setting that they make, whatever their spelling."""

from collections.abc import Iterable
from dataclasses import dataclass

from stoker.facts.launch import Option, Source
from stoker.plan.arguments import FALSY, last, whole_number
from stoker.plan.flags import Flags

_PRECEDENCE: tuple[Source, ...] = (
    *("default", "auto", "tuned", "planner", "environment", "preset", "user", "stoker"),
)
# The engine adds up every occurrence of these. Of any other flag it obeys the last.
_CUMULATIVE = frozenset({
    *("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled", "--rpc"),
    *("--override-tensor", "--override-tensor-draft", "--override-kv", "--spec-type", "--tags"),
    *("--chat-template-kwargs", "--logit-bias", "--dry-sequence-breaker", "--reverse-prompt"),
})  # fmt: skip
# With these values a flag asks for an automatic choice.
_LEFT_OPEN = {"--gpu-layers": ("auto", "-1"), "--parallel": ("-1", "0"), "--load-mode": ("auto",)}


@dataclass(frozen=True)
class Choices:
    options: tuple[Option, ...]
    flags: Flags

    @classmethod
    def settle(cls, options: Iterable[Option], flags: Flags) -> "Choices":
        """Keeps the strongest option for each setting, in the place of the first."""
        kept: dict[object, Option] = {}
        for index, option in enumerate(options):
            names = flags.spellings(option.flag)
            key = names if _CUMULATIVE.isdisjoint(names) else index
            rival = kept.get(key, option)
            if _PRECEDENCE.index(option.source) >= _PRECEDENCE.index(rival.source):
                kept[key] = option
        return cls(tuple(kept.values()), flags)

    def get(self, name: str) -> Option | None:
        return last(self.options, *self.flags.spellings(name))

    def values(self, name: str) -> list[str]:
        """The comma-separated items of every occurrence."""
        found = (o for o in self.options if o.flag in self.flags.spellings(name))
        return [item.strip() for o in found for v in o.values for item in v.split(",") if item]

    def value(self, name: str, default: str = "") -> str:
        option = self.get(name)
        return option.values[0] if option and option.values else default

    def number(self, name: str, default: int = 0) -> int:
        option = self.get(name)
        return whole_number(option, -(2**31)) if option else default

    def is_on(self, name: str, default: bool = False) -> bool:
        option, flag = self.get(name), self.flags.get(name)
        if option is None:
            return default
        return not (flag and option.flag in flag.negations) and self.value(name) not in FALSY

    def is_open(self, name: str) -> bool:
        """Whether nobody has decided this setting, so that an automatic choice may."""
        option = self.get(name)
        is_weak = option is None or option.source in ("default", "auto")
        return is_weak or self.value(name) in _LEFT_OPEN.get(name, ())

    def put(self, option: Option) -> "Choices":
        """In place of whatever made that setting before."""
        old = self.get(option.flag)
        options = [option if o is old else o for o in self.options]
        return Choices((*options, *(() if old else (option,))), self.flags)

    def choose(self, name: str, value: object, reason: str) -> "Choices":
        """An automatic choice, if the setting is open and the engine has it. None is a switch."""
        if name not in self.flags or not self.is_open(name):
            return self
        flag = old.flag if (old := self.get(name)) and old.values else name
        return self.put(Option(flag, () if value is None else (str(value),), "auto", reason))

    def without(self, name: str) -> "Choices":
        names = self.flags.spellings(name)
        return Choices(tuple(o for o in self.options if o.flag not in names), self.flags)
