"""Writes the systemd or launchd file that starts the server as this shell would."""

import getpass
import plistlib
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from stoker.errors import InputError
from stoker.files import write_atomically
from stoker.notes import Note
from stoker.server.config import ServeConfig
from stoker.server.keys import KeyFile, Keyring

_CARRIED = re.compile(
    r"(STOKER|OLLAMA|LLAMA|GGML|HF|CUDA|HIP|HSA|ROCR|VK|ONEAPI|SYCL|ZES?)_\w+"
    r"|GPU_DEVICE_ORDINAL|XDG_(DATA|CACHE|STATE)_HOME"
    r"|LD_LIBRARY_PATH|SSL_CERT_(FILE|DIR)|(?i:(HTTPS?|NO)_PROXY)"
)
_KEY_VARIABLE = re.compile(r"\w+_API_KEY")
_SECRET_VARIABLE = re.compile(r"\w+_(API_KEY|TOKEN|AUTH)")
_URL_WITH_LOGIN = re.compile(r"(\w+://)?[^/@]+:[^/@]*@")
_SECRET_FLAGS = ("--api-key", "--hf-token", "-hft")
_PUBLIC = "a service's command and variables can be read by other users"
_USE_STORED_KEYS = "Use `stoker key create NAME`, or --api-key-file."
_STOP_SECONDS = 30
"""The time that requests have to end, and conversations to be saved."""


@dataclass(frozen=True)
class Unit:
    """What any service manager must know to start the server."""

    command: tuple[str, ...]
    environment: Mapping[str, str]
    folder: Path
    """The folder that relative paths in the command start from."""
    log: Path
    """Where the output goes under a manager that has no journal."""
    user: str | None
    """Set if the system's manager runs it, and not the user's own."""
    notes: tuple[Note, ...]


@dataclass(frozen=True)
class Manager:
    render: Callable[[Unit], str]
    system_path: Path
    user_path: Callable[[], Path]
    start: Callable[[Unit, Path], list[str]]
    """Returns the shell commands that start the unit."""


def describe_unit(
    config: ServeConfig, flags: Sequence[str], environ: Mapping[str, str], *, is_system: bool
) -> Unit:
    carried = {name: environ[name] for name in sorted(environ) if _CARRIED.fullmatch(name)}
    secrets = [name for name, value in carried.items() if _is_secret(name, value)]
    _refuse_to_lose_a_key(config, flags, secrets)
    unit = Unit(
        # -P: nothing in the working folder is imported.
        command=(sys.executable, "-P", "-m", "stoker", "serve", *flags),
        environment={name: value for name, value in carried.items() if name not in secrets},
        folder=Path.cwd(),
        log=config.settings.paths.logs / "service.log",
        user=getpass.getuser() if is_system else None,
        notes=tuple(Note("secret-left-out", f"{n} is left out: {_PUBLIC}.") for n in secrets),
    )
    for text in (*unit.command, *unit.environment.values(), str(unit.folder)):
        if not text.isprintable():
            raise InputError(f"{text!r} has a control character, which a unit cannot hold.")
    return unit


def write_unit(unit: Unit, text: str, path: Path, *, replaces: bool) -> None:
    if path.exists() and not replaces and path.read_bytes() != text.encode():
        raise InputError(f"{path} exists and differs. Add --force to replace it.")
    unit.log.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.encode())
    path.chmod(0o644)


def _is_secret(name: str, value: str) -> bool:
    return bool(value and (_SECRET_VARIABLE.fullmatch(name) or _URL_WITH_LOGIN.match(value)))


def _refuse_to_lose_a_key(config: ServeConfig, flags: Sequence[str], secrets: list[str]) -> None:
    names = {flag.partition("=")[0].replace("_", "-") for flag in flags}
    for flag in names.intersection(_SECRET_FLAGS):
        step = _USE_STORED_KEYS if flag == "--api-key" else "Pull the model first."
        raise InputError(f"{flag} is refused: {_PUBLIC}. {step}")
    if "--api-key-file" in names or Keyring((), KeyFile(config.settings.paths)).needs_key():
        return
    for name in filter(_KEY_VARIABLE.fullmatch, secrets):
        if config.api_keys:
            raise InputError(
                f"Without {name} the server would need no key, and {_PUBLIC}. {_USE_STORED_KEYS}"
            )


def _quoted(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
    return f'"{escaped}"'


def _systemd_unit(unit: Unit) -> str:
    program, *arguments = unit.command
    words = [program, *(argument.replace("$", "$$") for argument in arguments)]
    lines = [
        "[Unit]",
        "Description=stoker, a server for language models",
        *(["Wants=network-online.target", "After=network-online.target"] if unit.user else []),
        "",
        "[Service]",
        "Type=exec",
        f"ExecStart={' '.join(map(_quoted, words))}",
        f"WorkingDirectory={str(unit.folder).replace('%', '%%').rstrip('/')}/",
        *(f"Environment={_quoted(f'{name}={text}')}" for name, text in unit.environment.items()),
        *([f"User={unit.user}"] if unit.user else []),
        "Restart=on-failure",
        "RestartSec=3",
        f"RestartPreventExitStatus={InputError.exit_status}",
        "# Only stoker gets SIGTERM: it needs its engines to save the conversations.",
        "KillMode=mixed",
        f"TimeoutStopSec={_STOP_SECONDS}",
        "# If the kernel kills an engine for its memory, stoker goes on.",
        "OOMPolicy=continue",
        "",
        "[Install]",
        f"WantedBy={'multi-user' if unit.user else 'default'}.target",
    ]
    return "\n".join(lines) + "\n"


def _systemd_start(unit: Unit, path: Path) -> list[str]:
    systemctl = "sudo systemctl" if unit.user else "systemctl --user"
    return [
        f"{systemctl} enable {shlex.quote(str(path))}",
        f"{systemctl} restart {shlex.quote(path.name)}",
        *([] if unit.user else ["loginctl enable-linger    # to keep it after you log out"]),
    ]


def _launchd_unit(unit: Unit) -> str:
    job = {
        "Label": "stoker",
        "ProgramArguments": list(unit.command),
        "EnvironmentVariables": dict(unit.environment),
        "WorkingDirectory": str(unit.folder),
        "StandardErrorPath": str(unit.log),
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ExitTimeOut": _STOP_SECONDS,
        "ProcessType": "Interactive",  # Any other kind has its CPU and disk throttled.
    }
    return plistlib.dumps(job | ({"UserName": unit.user} if unit.user else {})).decode()


def _launchd_start(unit: Unit, path: Path) -> list[str]:
    file = shlex.quote(str(path))
    if unit.user:
        return [f"sudo launchctl bootstrap system {file}"]
    return [f"launchctl bootstrap gui/$(id -u) {file}"]


MANAGERS = {
    "systemd": Manager(
        _systemd_unit,
        Path("/etc/systemd/system/stoker.service"),
        lambda: platformdirs.user_config_path("systemd") / "user/stoker.service",
        _systemd_start,
    ),
    "launchd": Manager(
        _launchd_unit,
        Path("/Library/LaunchDaemons/stoker.plist"),
        lambda: Path.home() / "Library/LaunchAgents/stoker.plist",
        _launchd_start,
    ),
}
