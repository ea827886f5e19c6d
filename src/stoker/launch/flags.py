"""llama-server's command line: an engine's flags, those that stoker takes over, and a parser."""

import difflib
import functools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from stoker.errors import InputError
from stoker.settings import parse_switch

_HELP_COLUMN = 40
_ENTRY = re.compile(r"^-(?!----).*(?:\n(?:[ \t].*)?$)*", re.MULTILINE)
_NAMES = re.compile(r"-[^\s,]+(?:,\s+-[^\s,]+)*")
_VARIABLE = re.compile(r"\(env: (\w+)\)")
_TWO_VALUES = re.compile(r"[A-Z]+ [A-Z]+")
# Such a flag is still listed, but only to fail with the name of its successor.
_REMOVED = re.compile(r"argument\s+has\s+been\s+removed")
_FLAG_LIKE = re.compile(r"--?[A-Za-z]")
# A quote that is never closed runs to the end. A backslash is ordinary, for Windows paths.
_PIECE = re.compile(r""""([^"]*)"?|'([^']*)'?|([^ \t\r\n"']+)""")
_WORD = re.compile(f"(?:{_PIECE.pattern})+")


@dataclass(frozen=True)
class Option:
    """One flag with its values, as text."""

    flag: str
    values: tuple[str, ...] = ()
    origin: str = ""
    """Where it was written, if not on the command line."""

    @property
    def words(self) -> tuple[str, ...]:
        return (self.flag, *self.values)

    @property
    def named(self) -> str:
        """The flag as an error message names it."""
        return f"{self.flag} ({self.origin})" if self.origin else self.flag


@dataclass(frozen=True)
class FlagSpec:
    """One flag as a --help lists it."""

    names: tuple[str, ...]
    negations: tuple[str, ...] = ()
    hint: str = ""
    """The placeholder for its value; a switch has none."""
    variable: str | None = None
    description: str = ""

    @property
    def spellings(self) -> tuple[str, ...]:
        return self.names + self.negations

    @property
    def arity(self) -> int:
        if not self.hint:
            return 0
        return 2 if _TWO_VALUES.fullmatch(self.hint) else 1


class Flags:
    """A set of flags by name. Where two share a name, the later one has it."""

    def __init__(self, flags: Iterable[FlagSpec]) -> None:
        self._by_name = {name: flag for flag in flags for name in flag.spellings}

    def __iter__(self) -> Iterator[FlagSpec]:
        return iter(dict.fromkeys(self._by_name.values()))

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def get(self, name: str) -> FlagSpec | None:
        return self._by_name.get(name)

    def spellings(self, name: str) -> tuple[str, ...]:
        """Returns every name that sets the same thing, negations included."""
        flag = self.get(name)
        return flag.spellings if flag else (name,)

    def nearest(self, name: str) -> str | None:
        return next(iter(difflib.get_close_matches(name, self._by_name, n=1, cutoff=0.75)), None)


NO_FLAGS = Flags(())


@functools.lru_cache(maxsize=8)
def read_flags(help_text: str) -> Flags:
    entries = _ENTRY.findall(help_text.replace("\r", ""))
    return Flags(flag for entry in entries if (flag := _read_entry(entry)))


def _read_entry(entry: str) -> FlagSpec | None:
    line = entry.partition("\n")[0]
    shares_line_with_text = line[_HELP_COLUMN - 3 : _HELP_COLUMN].isspace()
    head = line[:_HELP_COLUMN] if shares_line_with_text else line
    listed = _NAMES.match(head)
    if not listed or _REMOVED.search(entry):
        return None
    names = tuple(name.strip() for name in listed[0].split(","))
    split = _first_negation(names)
    variable = _VARIABLE.search(entry)
    return FlagSpec(
        names=names[:split],
        negations=names[split:],
        hint=head[listed.end() :].strip(),
        variable=variable[1] if variable else None,
        description=" ".join(entry[len(head) :].split()),
    )


def _first_negation(names: tuple[str, ...]) -> int:
    """Negations come last, their short forms first: `--repack, -nr, --no-repack`."""
    index = next((i for i, name in enumerate(names) if name.startswith("--no-")), None)
    if index is None:
        return len(names)
    while index and not names[index - 1].startswith("--"):
        index -= 1
    return index or len(names)


def split_words(text: str) -> list[str]:
    words = (_PIECE.findall(word[0]) for word in _WORD.finditer(text))
    return ["".join("".join(piece) for piece in pieces) for pieces in words]


def words_of(options: Iterable[Option]) -> list[str]:
    return [word for option in options for word in option.words]


def parse_words(words: Sequence[str], flags: Flags) -> list[Option]:
    """Reads `--flag value` and `--flag=value`. An unknown flag keeps the words up to the next."""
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
    """Returns the options that llama-server would take from `LLAMA_ARG_*` and its like."""
    by_variable = {flag.variable: flag for flag in flags if flag.variable}
    found = (_from_variable(name, flag, environ) for name, flag in by_variable.items())
    return list(filter(None, found))


def _from_variable(name: str, flag: FlagSpec, environ: Mapping[str, str]) -> Option | None:
    negated = name.replace("LLAMA_ARG_", "LLAMA_ARG_NO_")
    if flag.negations and negated != name and negated in environ:
        return Option(flag.negations[-1], (), f"{negated} is set")
    if not (value := environ.get(name, "").strip()):
        return None
    if flag.arity:
        return Option(flag.names[-1], (value,), f"{name} is set")
    try:
        names = flag.names if parse_switch(value) else flag.negations
    except ValueError:
        raise InputError(f"{name} is {value!r}. Set it to on or off.") from None
    return Option(names[-1], (), f"{name} is set") if names else None


def last(options: Sequence[Option], *names: str) -> Option | None:
    """Returns the occurrence that llama-server would obey."""
    return next((option for option in reversed(options) if option.flag in names), None)


# The flags that concern the server or the choice of model, and so are stoker's


def _flag(
    names: str, hint: str, description: str, no: str = "", env: str | None = "LLAMA_ARG_{}"
) -> FlagSpec:
    """`env` names the flag's variable, in which `{}` is API_PREFIX for `--api-prefix`."""
    long_name = next(name for name in names.split() if name.startswith("--"))
    variable = env and env.format(long_name[2:].upper().replace("-", "_"))
    return FlagSpec(tuple(names.split()), tuple(no.split()), hint, variable, description)


SERVER_FLAGS = (
    _flag("-m --model", "MODEL", "A stored name, a GGUF file or a folder."),
    _flag("-hf -hfr --hf-repo", "ORG/REPO[:QUANT]", "Pull it if need be."),
    _flag("-hff --hf-file", "FILE", "The file in that repository."),
    _flag("-hft --hf-token", "TOKEN", "For private and gated repositories.", env="HF_TOKEN"),
    _flag("--offline", "", "Download nothing."),
    _flag("-mm --mmproj", "FILE", "The projector for images or audio."),
    _flag(
        "--mmproj-auto",
        "",
        "Whether to load a stored model's projector.",
        no="--no-mmproj-auto --no-mmproj",
    ),
    _flag("-a --alias", "NAME,...", "The model's name in the API."),
    _flag("--host", "HOST,...", "Addresses, or socket paths ending in .sock."),
    _flag("--port", "PORT", "11434 unless STOKER_HOST says otherwise."),
    _flag("--api-key", "KEY,...", "Keys that callers must send.", env="LLAMA_API_KEY"),
    _flag("--api-key-file", "FILE", "Such keys, one on each line."),
    _flag("--api-prefix", "PATH", "Serve every route below this path."),
    _flag(
        "--cors-origins", "ORIGIN,...", "The only other pages that may call, or localhost for none."
    ),
    _flag("--ssl-cert-file", "FILE", "Serve HTTPS with this PEM file."),
    _flag("--ssl-key-file", "FILE", "The key for that certificate."),
    _flag("--media-path", "FOLDER", "Let requests name its files by file:// URLs.", env=None),
    _flag("--media-allow-urls", "", "Fetch the public http(s) URLs of requests' media.", env=None),
    _flag("--media-allow-private-urls", "", "Fetch those at local and private addresses too."),
    _flag("--models-max", "N", "The most models loaded at once."),
    _flag("--models-dir", "FOLDER", "Serve its GGUF files too."),
    _flag("--models-preset", "FILE", "An INI file of models and flags."),
    _flag("--models-autoload", "", "Whether a request loads its model.", no="--no-models-autoload"),
    _flag("--require-gpu", "", "Refuse a model that would run on the CPU.", env=None),
    _flag("--ui --webui", "", "Whether to serve the page.", no="--no-ui --no-webui"),
    _flag("--log-disable", "", "Log only warnings and errors.", env=None),
    _flag("--log-jsonl", "", "Log as JSON lines.", no="--no-log-jsonl"),
)

_NO_CHAT_APP = "stoker serves its own page, not llama-server's."
_FIXED_CORS = "an allowed origin may use every method and header."
_NO_COOKIES = "stoker has no cookies, and a page may send its key."
_FIXED_PROPS = "callers cannot change the engine's properties."
# Accepted so that existing command lines work; the description says why nothing changes.
WITHOUT_EFFECT = (
    _flag("--ui-config --webui-config", "JSON", _NO_CHAT_APP),
    _flag("--ui-config-file --webui-config-file", "FILE", _NO_CHAT_APP),
    _flag("--cors-methods", "LIST", _FIXED_CORS),
    _flag("--cors-headers", "LIST", _FIXED_CORS),
    _flag("--cors-credentials", "", _NO_COOKIES, no="--no-cors-credentials"),
    _flag("--models-memory-margin", "N", "memory is always counted; see --fit-target."),
    _flag("-to --timeout", "N", "STOKER_CLIENT_TIMEOUT sets how long a client may take."),
    _flag("--sse-ping-interval", "N", "a silent stream is pinged every 30 seconds."),
    _flag("--slot-save-path", "PATH", "callers cannot save or restore slots."),
    _flag("--props", "", _FIXED_PROPS, env="LLAMA_ARG_ENDPOINT_PROPS"),
    _flag("--reuse-port", "", "the port is not shared."),
)
OWN_FLAGS = Flags([*SERVER_FLAGS, *WITHOUT_EFFECT])
# Each pair answers one question in two ways.
_RIVALS = (("--model", "--hf-repo"), ("--api-key", "--api-key-file"), ("--mmproj", "--mmproj-auto"))

_OPENING_FLAGS = (
    *("--tools", "--tools-runtime", "--allow-unauthenticated-tools", "--agent"),
    *("--mcp-servers-config", "--mcp-servers-json", "--ui-mcp-proxy", "--webui-mcp-proxy"),
    *("--ui-mcp-proxy-allow-private-urls", "--path", "--connect", "--connect-code"),
)
_GIVES_ACCESS = "It would give callers this machine's files or network; remove it."
_DOWNLOAD_FIRST = "Download the file, then give its path; or use -hf."
_NAMES_A_MODEL = "can download weights"
"""What the help says of shorthands such as --gpt-oss-20b-default, which would replace any model."""
REFUSED_FLAGS = {
    **dict.fromkeys(_OPENING_FLAGS, _GIVES_ACCESS),
    **dict.fromkeys(("--model-url", "--mmproj-url", "--docker-repo"), _DOWNLOAD_FIRST),
    **dict.fromkeys(("--version", "--list-devices"), "`stoker engine list` shows that."),
    "--completion-bash": "`stoker completion bash` prints stoker's own.",
    "--cache-list": "`stoker list` shows the models.",
}


def refuse_unoffered(options: Iterable[Option], engine_flags: Flags) -> None:
    for option in options:
        if option.flag.startswith(("--no-", "-no-")):  # Switching a refused feature off is fine.
            continue
        for advice in filter(None, map(REFUSED_FLAGS.get, engine_flags.spellings(option.flag))):
            raise InputError(f"stoker does not offer {option.named}. {advice}")
        if (flag := engine_flags.get(option.flag)) and _NAMES_A_MODEL in flag.description:
            raise InputError(f"stoker does not offer {option.named}. Name its model with -hf.")


def beneath(weaker: Iterable[Option], stronger: Iterable[Option]) -> list[Option]:
    """Returns `weaker` without the server's options that `stronger` decides. Keys do not add up."""
    decided = {name for option in stronger for name in OWN_FLAGS.spellings(option.flag)}
    rivals = (name for pair in _RIVALS if decided.intersection(pair) for name in pair)
    decided.update([spelling for name in rivals for spelling in OWN_FLAGS.spellings(name)])
    return [o for o in weaker if o.flag not in decided or o.flag not in OWN_FLAGS]
