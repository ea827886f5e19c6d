"""The servers in a comparison, and what `--against` says about them."""

import os
import re
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from stoker.bench.timing import Api
from stoker.errors import InputError
from stoker.facts.endpoint import Endpoint
from stoker.facts.engine import Engine
from stoker.facts.model import Model

STOKER_COMMAND = (sys.executable, "-m", "stoker")
_URL_OPTIONS = ("model", "key-env", "label")
_FORMS = "Give a URL such as http://127.0.0.1:8080, llama-server[:ENGINE] or stoker[:ENGINE]."


@dataclass(frozen=True)
class Running:
    """A server that someone else started."""

    label: str
    model: str
    endpoint: Endpoint
    api: Api


@dataclass(frozen=True)
class Launch:
    """A server that the benchmark starts. The command lacks only the address."""

    label: str
    model: str
    command: tuple[str, ...]
    engine: Engine
    variables: Mapping[str, str]
    api: Api = "openai"
    key: str = field(default_factory=secrets.token_urlsafe, repr=False)
    """The same at every start, since stoker keeps conversations apart by key."""

    @property
    def is_stoker(self) -> bool:
        return self.command[: len(STOKER_COMMAND)] == STOKER_COMMAND


Peer = Running | Launch


def stoker_launch(
    label: str, model: Model, engine: Engine, flags: Sequence[str], api: Api
) -> Launch:
    # By name where it has one, so that whatever is stored with the model applies.
    source = _file_flags(model) if model.origin == "file" else ("-m", model.name)
    # Or else a tuned profile could choose another engine than the one that is compared with.
    variables = {"STOKER_ENGINE": engine.name}
    command = (*STOKER_COMMAND, "serve", *source, *flags)
    return Launch(label, model.name, command, engine, variables, api)


def parse_peer(
    text: str,
    model: Model,
    flags: Sequence[str],
    api: Api,
    find_engine: Callable[[str | None], Engine],
) -> Peer:
    if "://" in text:
        return _running(text, model.name, api)
    program, _, selector = text.partition(":")
    if program == "stoker":
        engine = find_engine(selector or None)
        return stoker_launch(text, model, engine, flags, api)
    if program == "llama-server":
        engine = find_engine(selector or None)
        return Launch(text, model.name, (*engine.command, *_file_flags(model), *flags), engine, {})
    raise InputError(f"Cannot compare against {text!r}. {_FORMS}")


def _file_flags(model: Model) -> tuple[str, ...]:
    projector = ("--mmproj", str(model.projector)) if model.projector else ()
    return ("-m", str(model.weights[0]), *projector)


def _running(text: str, model: str, api: Api) -> Running:
    address, *pairs = (part.strip() for part in text.split(","))
    options = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if name not in _URL_OPTIONS or not value:
            raise InputError(
                f"--against has no option {name!r}, or its value is missing. "
                "Write URL,model=NAME,key-env=VARIABLE,label=TEXT; each is optional."
            )
        options[name] = value
    url = _base_url(address)
    key = None
    if (variable := options.get("key-env")) and not (key := os.environ.get(variable, "").strip()):
        raise InputError(f"The variable named by key-env for {url} is not set. Put the key in it.")
    return Running(options.get("label", url), options.get("model", model), Endpoint(url, key), api)


def _base_url(address: str) -> str:
    try:
        parts = urlsplit(address)
        is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable:
        raise InputError(f"Cannot compare against {address!r}. {_FORMS}")
    if "@" in parts.netloc or parts.query:
        raise InputError(
            "A URL for --against takes no password and no query, as it is shown in the report. "
            "Give a key with URL,key-env=VARIABLE."
        )
    path = re.sub(r"(/v1)?(/chat/completions)?$|/api(/chat)?$", "", parts.path.rstrip("/"), count=1)
    return f"{parts.scheme}://{parts.netloc}{path}"
