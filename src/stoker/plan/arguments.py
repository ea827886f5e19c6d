"""Between typed options and the words and variables of llama-server's command line."""

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from stoker.errors import InputError
from stoker.facts.launch import Option
from stoker.plan.flags import Flag, Flags

TRUTHY = frozenset({"on", "enabled", "true", "1"})
FALSY = frozenset({"off", "disabled", "false", "0"})
_FLAG_LIKE = re.compile(r"--?[A-Za-z]")


def render(options: Iterable[Option]) -> list[str]:
    return [word for option in options for word in (option.flag, *option.values)]


def parse_words(words: Sequence[str], flags: Flags) -> list[Option]:
    """Also takes `--flag=value`. An unknown flag keeps the words up to the next flag."""
    options = []
    remaining = deque(words)
    while remaining:
        word = remaining.popleft()
        if not _FLAG_LIKE.match(word):
            raise InputError(f"Expected a flag, found {word!r}. To name a model, use -m {word}.")
        name, equals, attached = word.partition("=")
        name = name.replace("_", "-") if name.startswith("--") else name
        values = [attached] if equals else []
        options.append(Option(name, _take_values(name, flags, values, remaining)))
    return options


def _take_values(name: str, flags: Flags, values: list[str], words: deque[str]) -> tuple[str, ...]:
    flag = flags.get(name)
    if flag is None:
        while words and not _FLAG_LIKE.match(words[0]):
            values.append(words.popleft())
        return tuple(values)
    while len(values) < flag.arity and words and words[0] not in flags:
        values.append(words.popleft())
    # Older engines had bare switches, such as -fa, where newer ones take on, off or auto.
    if not values and flag.hint.startswith("[on|"):
        return ("on",)
    if "--flash-attn" in flag.names and (values or (words and words[0] in ("on", "off", "auto"))):
        return tuple(values) or (words.popleft(),)
    if len(values) > flag.arity:
        raise InputError(f"{name} takes no value. Remove ={values[0]}.")
    if len(values) < flag.arity:
        raise InputError(f"{name} needs a value. Write {name} {flag.hint}.")
    return tuple(values)


def parse_variables(environ: Mapping[str, str], flags: Flags) -> list[Option]:
    """The options that llama-server would take from `LLAMA_ARG_*` and its other variables."""
    return [option for flag in flags if (option := _from_variable(flag, environ))]


def _from_variable(flag: Flag, environ: Mapping[str, str]) -> Option | None:
    if flag.variable is None:
        return None
    negated = flag.variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_")
    if flag.negations and negated != flag.variable and negated in environ:
        return Option(flag.negations[-1], (), "environment", f"{negated} is set")
    value = environ.get(flag.variable, "").strip()
    if not value:
        return None
    reason = f"{flag.variable} is set"
    if flag.arity:
        return Option(flag.names[-1], (value,), "environment", reason)
    if value.lower() not in TRUTHY | FALSY:
        raise InputError(f"{flag.variable} is {value!r}. Set it to on or off.")
    names = flag.names if value.lower() in TRUTHY else flag.negations
    return Option(names[-1], (), "environment", reason) if names else None


def parse_command_line(
    words: Sequence[str], environ: Mapping[str, str], flags: Flags
) -> list[Option]:
    """Variables first, and only those that no flag overrides."""
    given = parse_words(words, flags)
    overridden = {name for option in given for name in flags.spellings(option.flag)}
    return [o for o in parse_variables(environ, flags) if o.flag not in overridden] + given


def last(options: Sequence[Option], *names: str) -> Option | None:
    """The occurrence that the engine obeys."""
    return next((option for option in reversed(options) if option.flag in names), None)


def whole_number(option: Option, minimum: int = 0, maximum: int = 2**31 - 1) -> int:
    text = option.values[0].strip() if option.values else ""
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", text) or not minimum <= int(text) <= maximum:
        origin = f" ({option.reason})" if option.reason else ""
        raise InputError(
            f"{option.flag} is {text!r}{origin}. Give a whole number from {minimum} to {maximum}."
        )
    return int(text)
