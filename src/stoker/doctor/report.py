"""One file for a bug report: the check of the machine, the settings, and the last loads."""

import contextlib
import getpass
import os
import platform
import re
import shlex
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from stoker import __version__
from stoker.doctor.redaction import redacted, secrets_in, shown_variable, shown_words
from stoker.engine.log import latest_logs, read_log
from stoker.errors import InputError
from stoker.facts.findings import Diagnosis, Finding
from stoker.settings import Settings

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


def report_path(given: Path) -> Path:
    """A new file, or one in a folder."""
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
    """A quoted argument may hold line breaks."""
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
