"""The server's config, read from a llama-server command line, its variables and a preset.

The flags that stoker handles itself become a `ServeConfig`, and the rest its `ModelConfig`.
"""

import csv
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.engine.info import Engine
from stoker.errors import InputError
from stoker.fetch.pull import find_local, obtain
from stoker.files import read_text
from stoker.gguf.model import is_projector, model_facts
from stoker.inference.media import MediaSources
from stoker.kvcache.manager import CacheManager
from stoker.launch.config import ModelConfig, Source
from stoker.launch.flags import (
    OWN_FLAGS,
    SERVER_FLAGS,
    WITHOUT_EFFECT,
    Flags,
    Option,
    beneath,
    last,
    read_flags,
)
from stoker.launch.gather import plan_as_tuned, plan_model
from stoker.launch.plan import LaunchPlan
from stoker.launch.preset.file import NO_PRESET, PresetFile, find_projector, server_options
from stoker.launch.sources import for_server, from_flags, from_preset, grammar, parse_command_line
from stoker.launch.values import whole
from stoker.models.model import Model, Options
from stoker.notes import Note, OnProgress, ignore_progress
from stoker.scheduler.launch import LoadOptions, LoadRequest
from stoker.server.keys import KeyFile, Keyring
from stoker.settings import Settings, parse_list
from stoker.units import MIB

if TYPE_CHECKING:
    from aiohttp import web

NO_MODEL_LIMIT = 2**31
_ONE_MODEL_ONLY = ("--alias", "--mmproj", "--hf-file")
_MANY_MODELS_ONLY = ("--models-dir", "--models-preset", "--models-autoload", "--models-max")
_FOR_THE_DOWNLOAD = ("--hf-token", "--offline")
_OWN_PAGE_ONLY = "localhost"
"""llama-server's word, in --cors-origins, for no other origin."""


@dataclass(frozen=True)
class ModelRequest:
    """The one model that -m or -hf names, with the flags that describe it."""

    reference: str
    hub_file: str | None = None
    hub_token: str | None = None
    offline: bool = False
    projector: Path | None = None
    uses_projector: bool = True
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class ServeConfig:
    settings: Settings
    engine: Engine
    models: ModelConfig
    """What is asked of every model that is served."""
    model: ModelRequest | None = None
    models_folder: Path | None = None
    models_preset: Path | None = None
    autoloads: bool = True
    """Whether a request loads its model, or is refused until someone has."""
    uses_projectors: bool = True
    more_hosts: tuple[str, ...] = ()
    """Where it listens besides the address in `settings`, on the same port."""
    restricts_origins: bool = False
    """Whether only the origins in `settings` may call, and not the local ones too."""
    api_keys: tuple[str, ...] = ()
    prefix: str = ""
    tls: tuple[Path, Path] | None = None
    """The certificate and its key."""
    media: MediaSources = field(default_factory=MediaSources)
    is_quiet: bool = False
    serves_page: bool = True
    logs_json: bool = False
    notes: tuple[Note, ...] = ()
    first_options: Options | None = None
    """Lets requests choose how the one model is launched, and gives the first launch's options.

    With None, as for `serve -m`, they may choose only the context size.
    """
    is_private: bool = False
    """Whether it has one key, made for this run, and ignores the stored keys."""
    extend: Callable[["web.Application"], None] | None = None
    """Changes the application before it starts, as a cluster does to forward its requests."""
    serves_others: bool = False
    """Whether its callers are a gateway's, whose conversations must be kept apart."""


def read_command_line(
    words: Sequence[str],
    environ: Mapping[str, str],
    settings: Settings,
    engine: Engine,
    preset: PresetFile = NO_PRESET,
) -> ServeConfig:
    """Flags win over the preset, and the preset over `LLAMA_ARG_*` variables."""
    flags = read_flags(engine.help)
    inherited, typed = parse_command_line(words, environ, flags)
    of_preset = server_options(preset.keys, flags)
    options = [*beneath(inherited, of_preset), *beneath(of_preset, typed), *typed]
    given = _ServerFlags(options)
    keys_of_models = {name: value for name, value in preset.keys.items() if name != "MMPROJ"}
    models = for_server(
        settings,
        engine,
        from_flags(inherited, Source.VARIABLE, flags),
        from_preset(keys_of_models, Source.PRESET, flags),
        from_flags(typed, Source.FLAG, flags),
    )
    keys = _api_keys(given) or tuple(filter(None, [settings.api_key]))
    model, autoload = model_request(options, settings), given.option("--models-autoload")
    settings = _override(settings, given)
    return ServeConfig(
        settings=settings,
        engine=engine,
        models=models,
        model=model,
        models_folder=given.path("--models-dir"),
        models_preset=given.path("--models-preset"),
        autoloads=autoload is None or autoload.flag == "--models-autoload",
        uses_projectors=given.uses_projectors,
        more_hosts=_hosts(given)[1:],
        restricts_origins=bool(given.option("--cors-origins")) and "*" not in settings.origins,
        api_keys=keys,
        prefix=_prefix(given.value("--api-prefix") or ""),
        tls=_tls(given),
        media=_media_sources(given),
        serves_page=(page := given.option("--ui")) is None or not page.flag.startswith("--no-"),
        is_quiet=given.option("--log-disable") is not None,
        logs_json=given.is_on("--log-jsonl"),
        notes=(*preset.notes, *_without_effect(options, environ, has_model=model is not None)),
    )


def with_model_flag(words: Sequence[str], engine: Engine) -> list[str]:
    """Puts -m before the first word that is neither a flag nor a flag's value."""
    flags, index = grammar(read_flags(engine.help)), 0
    while index < len(words) and words[index].startswith("-"):
        flag = flags.get(words[index].replace("_", "-"))
        index += 1 + (flag.arity if flag else 0)
        if flag is None and "=" not in words[index - 1]:
            return list(words)  # An unknown flag may have values.
    return [*words[:index], "-m", *words[index:]] if index < len(words) else list(words)


def model_request(options: Sequence[Option], settings: Settings) -> ModelRequest | None:
    """Returns the model that the options name, if they name one."""
    given = _ServerFlags(options)
    reference = _model_reference(given)
    if reference is None:
        for name in _ONE_MODEL_ONLY:
            if option := given.option(name):
                named = replace(option, flag=name).named
                raise InputError(f"{named} describes one model. Name that model with -m or -hf.")
        return None
    projector = given.value("--mmproj")
    return ModelRequest(
        reference=reference,
        hub_file=given.value("--hf-file"),
        hub_token=given.value("--hf-token"),
        offline=given.option("--offline") is not None,
        projector=find_projector(projector, settings) if projector else None,
        uses_projector=given.uses_projectors,
        aliases=given.items("--alias"),
    )


def obtain_model(request: ModelRequest, settings: Settings, on_progress: OnProgress) -> Model:
    """Returns the model, after downloading or converting it if need be."""
    model = obtain(
        request.reference,
        settings,
        on_progress,
        file=request.hub_file,
        token=request.hub_token,
        offline=request.offline,
    )
    return _as_requested(model, request)


def find_model(request: ModelRequest, settings: Settings) -> Model:
    """Returns the model if it is here already. Nothing is downloaded or converted."""
    if request.hub_file:
        return obtain_model(replace(request, offline=True), settings, ignore_progress)
    return _as_requested(find_local(request.reference, settings), request)


def preview(
    config: ServeConfig, model: Model, *, vram: Sequence[int] | None, ram: int | None
) -> LaunchPlan:
    """Returns the plan that a server would launch, here or with `vram` and `ram` bytes."""
    settings, request = config.settings, LoadRequest.of(model, LoadOptions(), config.models)
    if vram is None and ram is None:
        plan = plan_as_tuned(model, request.config, config.engine, settings)
    else:  # What was measured here says nothing of another machine.
        plan = plan_model(model, request.config, config.engine, settings, vram=vram, ram=ram)
    cache_manager = CacheManager(
        settings, Keyring(config.api_keys, KeyFile(settings.paths)).has_several_owners()
    )
    return cache_manager.configure(model, plan, is_dry_run=True).plan


class _ServerFlags:
    """The options that stoker handles, under any of their spellings."""

    def __init__(self, options: Sequence[Option]) -> None:
        self._options = options
        self._flags = Flags(SERVER_FLAGS)

    @property
    def uses_projectors(self) -> bool:
        return self.option("--mmproj-auto") is None or self.is_on("--mmproj-auto")

    def option(self, name: str) -> Option | None:
        return last(self._options, *self._flags.spellings(name))

    def value(self, name: str) -> str | None:
        return option.values[0] if (option := self.option(name)) else None

    def path(self, name: str) -> Path | None:
        return Path(value).expanduser().absolute() if (value := self.value(name)) else None

    def is_on(self, name: str) -> bool:
        return (option := self.option(name)) is not None and option.flag == name

    def values(self, name: str) -> list[str]:
        return [o.values[0] for o in self._options if o.flag in self._flags.spellings(name)]

    def items(self, name: str) -> tuple[str, ...]:
        rows = csv.reader(value.replace("\n", ",") for value in self.values(name))
        return tuple(item.strip() for row in rows for item in row if item.strip())


def _without_effect(
    options: Sequence[Option], environ: Mapping[str, str], *, has_model: bool
) -> list[Note]:
    texts = []
    for option in options:
        if not (flag := OWN_FLAGS.get(option.flag)):
            continue
        if flag in WITHOUT_EFFECT and option.flag not in flag.negations:
            texts.append(f"{option.named} has no effect: {flag.description}")
        elif has_model and flag.names[-1] in _MANY_MODELS_ONLY:
            texts.append(f"{option.named} has no effect with -m or -hf.")
        elif not (has_model or option.origin) and flag.names[-1] in _FOR_THE_DOWNLOAD:
            texts.append(
                f"{option.flag} has no effect without -m or -hf, the only download at start."
            )
    if environ.get("AIP_MODE") == "PREDICTION":
        texts.append("AIP_MODE has no effect: stoker has no routes for Vertex AI.")
    return [Note("flag-without-effect", text) for text in texts]


def _override(settings: Settings, given: _ServerFlags) -> Settings:
    address = settings.address
    if hosts := _hosts(given):
        address = replace(address, host=hosts[0])
    if port := given.option("--port"):
        address = replace(address, port=_whole_number(port, 65535))
    scheme = "https" if given.option("--ssl-cert-file") else "http"
    address = replace(address, scheme=scheme, path="")
    settings = replace(settings, address=address)
    if given.option("--cors-origins"):
        origins = (each for each in given.items("--cors-origins") if each != _OWN_PAGE_ONLY)
        settings = replace(settings, origins=tuple(origins))
    if given.option("--require-gpu"):
        settings = replace(settings, requires_gpu=True)
    if limit := given.option("--models-max"):
        # To llama-server 0 is no limit; to the variable it is the default.
        most = _whole_number(limit, NO_MODEL_LIMIT - 1) or NO_MODEL_LIMIT
        settings = replace(settings, max_loaded_models=most)
    return settings


def _hosts(given: _ServerFlags) -> tuple[str, ...]:
    hosts = (host.strip("[]") for host in parse_list(given.value("--host") or ""))
    return tuple(dict.fromkeys(hosts))


def _whole_number(option: Option, most: int) -> int:
    number = whole(0, most)
    try:
        return number.parse(option.values[0])
    except ValueError:
        raise InputError(
            f"{option.named} is {option.values[0]!r}. Give {number.expected}."
        ) from None


def _model_reference(given: _ServerFlags) -> str | None:
    """As in llama-server a repository wins over -m, but a variable never wins over a flag."""
    named = [option for name in ("--hf-repo", "-m") if (option := given.option(name))]
    option = min(named, key=lambda option: bool(option.origin), default=None)
    if option is None:
        return None
    if not option.values[0].strip():
        raise InputError(f"{option.flag} is empty. Name a model, or omit it to serve them all.")
    is_repository = option is given.option("--hf-repo")
    return f"hf.co/{option.values[0].removeprefix('hf.co/')}" if is_repository else option.values[0]


def _api_keys(given: _ServerFlags) -> tuple[str, ...]:
    keys = list(given.items("--api-key"))
    if given.option("--api-key") and not keys:
        raise InputError("--api-key is empty, which would let everyone in. Give a key or omit it.")
    for name in given.values("--api-key-file"):
        lines = (line.strip() for line in read_text(Path(name).expanduser(), MIB).splitlines())
        found = [line for line in lines if line and not line.startswith("#")]
        if not found:
            raise InputError(f"{name} holds no API key. Write one on each line.")
        keys += found
    return tuple(keys)


def _media_sources(given: _ServerFlags) -> MediaSources:
    name = given.value("--media-path")
    folder = Path(name).expanduser().absolute() if name else None
    if name is not None and not (folder and folder.is_dir()):
        raise InputError(f"--media-path is {name!r}, which is not a folder. Check the path.")
    private = given.is_on("--media-allow-private-urls")
    return MediaSources(folder, private or given.is_on("--media-allow-urls"), private)


def _prefix(text: str) -> str:
    if not re.fullmatch(r"[\w/.~-]*", text, re.ASCII):
        raise InputError(f"--api-prefix is {text!r}. Give a plain path such as /llm.")
    return f"/{text.strip('/')}".removesuffix("/")


def _tls(given: _ServerFlags) -> tuple[Path, Path] | None:
    certificate, key = given.value("--ssl-cert-file"), given.value("--ssl-key-file")
    if certificate and key:
        return Path(certificate).expanduser(), Path(key).expanduser()
    if certificate or key:
        raise InputError("TLS needs both --ssl-cert-file and --ssl-key-file. Give the other too.")
    return None


def _as_requested(model: Model, request: ModelRequest) -> Model:
    if request.projector and not is_projector(model_facts([request.projector])):
        raise InputError(f"{request.projector} is not a projector. Give the model's mmproj file.")
    if request.projector or not request.uses_projector:
        others = {name: value for name, value in model.settings.items() if name != "MMPROJ"}
        model = replace(model, projector=request.projector, settings=others)
    # llama-server keeps its aliases sorted, and goes by the first.
    return replace(model, name=min(request.aliases)) if request.aliases else model
