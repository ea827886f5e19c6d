"""Writes a bug report: the check of the machine, the settings, and the last loads.

The report is meant to be published, so keys, prompts and the names of users and hosts are removed.
"""

import contextlib
import getpass
import os
import platform
import re
import shlex
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from stoker import __version__
from stoker.doctor.findings import Diagnosis, Finding
from stoker.engine.log import latest_logs, read_log
from stoker.errors import InputError
from stoker.settings import Settings

HIDDEN = "[hidden]"
_SECRET_NAME = re.compile("KEY|TOKEN|AUTH|SECRET|PASS|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 4
_PATTERNS = (
    (re.compile(r"(?<=://)[^/\s]+@"), f"{HIDDEN}@"),
    (re.compile(r"\b(?:hf_|sk-|ghp_)[\w-]{16,}|\b(?:GPU|MIG)-[0-9a-f-]{36}"), HIDDEN),
    (re.compile(r"(?<![\w.~-])/(?:home|Users)/[^/\s'\"]+"), "~"),
    (re.compile(r"\b[A-Za-z]:[\\/]+Users[\\/]+[^/\\\n'\"]+"), "~"),
)
# A number, a word such as q8_0, a list of those, or a model's file.
_PLAIN_VALUE = re.compile(r"[\w.,:+-]{1,40}|.*\.gguf")
_TEXT_FLAG = re.compile(
    "key|token|auth|prompt|message|alias|template|grammar|schema", re.IGNORECASE
)
_FLAG = re.compile(r"--?[a-z][a-z0-9_-]*", re.IGNORECASE)

_LOADS = 3
_LONGEST_LOAD = 400
_LONGEST_LINE = 400
_VARIABLES = (
    *("STOKER_", "OLLAMA_", "LLAMA_", "GGML_", "CUDA_", "NVIDIA_", "HIP_", "ROCR_", "HSA_"),
    *("VK_", "OMP_", "LD_LIBRARY_PATH"),
)
# An engine takes no request before one of these lines, so no prompt can come before it.
_LOADED = re.compile(r"model loaded|all slots are idle|\| task \d|converted request")
# A template may hold a system prompt, and runs over many lines.
_TEMPLATE = re.compile(r"chat[_ ]template")
_ENGINES_OWN = re.compile(r"[\d.]+ [DIWE] |(?:srv|slot) |main: |(?:llama|ggml|common|print)_\w+: ")


def secrets_in(environ: Mapping[str, str]) -> list[str]:
    """Returns the values of secret variables, and the parts of a list or of USER:PASSWORD@HOST."""
    values = (value for name, value in environ.items() if _SECRET_NAME.search(name))
    parts = (part.strip("\"' ") for value in values for part in (value, *re.split("[,:@]", value)))
    return [part for part in parts if len(part) >= _SHORTEST_SECRET and not part.isdecimal()]


def redacted(
    text: str, secrets: Iterable[str], homes: Iterable[str], names: Mapping[str, str]
) -> str:
    """Removes what is private. `names` maps each private name to the word that stands for it."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    for home in sorted((home for home in homes if home.strip("/\\")), key=len, reverse=True):
        text = re.sub(rf"{re.escape(home)}(?![\w-])", "~", text)
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    for name, word in names.items():
        if name:
            text = re.sub(
                rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", word, text, flags=re.IGNORECASE
            )
    return text


def shown_variable(name: str, value: str) -> str:
    is_private = _SECRET_NAME.search(name) or _TEXT_FLAG.search(name) or " " in value.strip()
    return f"{name}={HIDDEN if is_private else value}"


def shown_words(words: Iterable[str]) -> Iterator[str]:
    """Yields a command line's words, hiding any value that could be a prompt or a key."""
    flag = ""
    for word in words:
        if _FLAG.fullmatch(word):
            flag = word
        elif flag == "-p" or _TEXT_FLAG.search(flag) or not (_is_plain(word) or flag in ("", "-m")):
            word = HIDDEN
        yield word


def report_path(given: Path) -> Path:
    """Returns where to write: the given file if it is new, or a new file in the given folder."""
    path = given / time.strftime("stoker-report-%Y%m%d-%H%M%S.md") if given.is_dir() else given
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and is not overwritten. Name a new file for the report.")
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent}. Name another file for the report.")
    return path


def write_report(path: Path, diagnosis: Diagnosis, settings: Settings) -> None:
    text = "\n".join(_lines(diagnosis, settings)) + "\n"
    names = {socket.gethostname().partition(".")[0]: "HOST", Path.home().name: "USER"}
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "USER"
    homes = (str(Path.home()), str(Path.home().resolve()))
    try:
        with path.open("x", encoding="utf-8", errors="replace") as file:
            file.write(redacted(text, secrets_in(os.environ), homes, names))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file.") from error


def _is_plain(word: str) -> bool:
    return _PLAIN_VALUE.fullmatch(word) is not None


def _lines(diagnosis: Diagnosis, settings: Settings) -> Iterator[str]:
    yield f"# stoker {__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield f"\n{diagnosis.summary}"
    for finding in diagnosis.findings:
        yield from _finding(finding)
    yield "\n## This machine\n"
    yield from (f"- {label}: {value}" for label, value in diagnosis.facts.items())
    yield "\n## Variables\n"
    chosen = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    yield from (f"    {shown_variable(*item)}" for item in chosen)
    trials = (
        latest_logs(settings.paths.logs / "doctor/trials") if "Model" in diagnosis.facts else []
    )
    for log in (*trials[:1], *latest_logs(settings.paths.logs)[:_LOADS]):
        yield f"\n## {log.name}, up to the end of the load\n"
        yield from (f"    {line}" for line in _shortened(list(_load(read_log(log)))))


def _finding(finding: Finding) -> Iterator[str]:
    yield f"\n## {finding.severity}: {finding.code}\n"
    for each in (finding, *finding.symptoms):
        yield f"{each.summary}\n"
        yield from (f"    {quote.file}: {quote.text}" for quote in each.evidence)
    yield f"\n{finding.fix}"


def _load(log: str) -> Iterator[str]:
    """Yields an engine's log up to the end of the load, without the chat template."""
    command, rest = _split_command(log)
    yield " ".join(shown_words(command))
    is_in_template = False
    for line in rest.splitlines():
        if _LOADED.search(line):
            return
        if _TEMPLATE.search(line):
            is_in_template = True
        elif not is_in_template or _ENGINES_OWN.match(line):
            is_in_template = False
            yield line


def _split_command(log: str) -> tuple[list[str], str]:
    """Splits the command line from the rest. A quoted argument may hold line breaks."""
    end = 0
    while end := log.find("\n", end) + 1:
        with contextlib.suppress(ValueError):
            return shlex.split(log[:end]), log[end:]
    return [], ""


def _shortened(lines: list[str]) -> list[str]:
    if len(lines) > _LONGEST_LOAD:
        half = _LONGEST_LOAD // 2
        lines = [*lines[:half], f"[{len(lines) - 2 * half} lines left out]", *lines[-half:]]
    return [lines[0], *(line for line in lines[1:] if len(line) <= _LONGEST_LINE)]
