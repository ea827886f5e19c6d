"""Each source of a model's settings as a partial `ModelConfig`, and `resolve`, which joins them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from stoker.engine.info import Engine
from stoker.errors import InputError
from stoker.launch.config import (
    SETTINGS,
    Choice,
    ModelConfig,
    Setting,
    Source,
    by_precedence,
    config_of,
    unread_choice,
    unread_setting,
)
from stoker.launch.flags import (
    NO_FLAGS,
    OWN_FLAGS,
    Flags,
    FlagSpec,
    Option,
    last,
    parse_variables,
    parse_words,
    refuse_unoffered,
    split_words,
)
from stoker.launch.plan import checked
from stoker.launch.preset.inputs import is_key
from stoker.launch.preset.keys import STRICT_KEYS, Preset, from_keys, tidy_value, value_fault
from stoker.launch.values import SWITCH
from stoker.models.model import OPTIONS, Model, Options, range_fault
from stoker.settings import Settings

_C = ModelConfig
NO_CONFIG = ModelConfig()
KEEP_ALIVE = "--keep-alive"
"""No flag of llama-server's, but a section of --models-preset may have it."""
_BY_FLAG = {name: setting for setting in SETTINGS for name in setting.flag.spellings}
_BY_NAME = {setting.name: setting for setting in SETTINGS}
# Newer engines no longer list these, but their variables live on in users' service files.
_RETIRED = (
    FlagSpec(("--draft-max",), hint="N", variable="LLAMA_ARG_DRAFT_MAX"),
    FlagSpec(("--draft-min",), hint="N", variable="LLAMA_ARG_DRAFT_MIN"),
)
# These three are Ollama's.
_DEFAULT_DRAFT_LENGTH = 4
_SMALLEST_CONTEXT = 4
_SMALLEST_CONTEXT_WITH_IMAGES = 2048
# With these values an option of Ollama's leaves the choice open, and many clients send them.
_OPEN_OPTIONS = {"num_ctx": 0, "num_batch": 0, "num_thread": 0, "num_gpu": -1, "main_gpu": -1}


def from_request(options: Options) -> ModelConfig:
    """Reads a request's options that shape a launch: `num_ctx` becomes `request_context`."""
    shaping = {n: v for n, v in options.items() if n in OPTIONS and OPTIONS[n].shapes_launch}
    for name, value in shaping.items():
        if fault := range_fault(name, value):
            raise InputError(f"The option {fault} Correct it, or leave it out.")
    return config_of(_from_options(shaping, Source.REQUEST))


def _from_options(options: Options, source: Source) -> Iterator[Choice[Any]]:
    for name, value in options.items():
        is_open = name in _OPEN_OPTIONS and isinstance(value, int) and value <= _OPEN_OPTIONS[name]
        if name in OPTIONS and not is_open:
            for setting, meant in _meaning(name, value):
                yield Choice(setting, meant, source, f"{name} is {value}")


def _meaning(name: str, value: Any) -> list[tuple[Setting[Any], object]]:
    """Returns the settings that one of Ollama's options makes."""
    match name:
        case "num_ctx":
            return [(_C.request_context, value)]
        case "num_batch":
            return [(_C.batch, value), (_C.micro_batch, value)]
        case "num_thread":
            return [(_C.threads, value)]
        case "num_gpu":
            return [(_C.gpu_layers, value)]
        case "main_gpu":
            return [(_C.split_mode, "none"), (_C.main_gpu, value)]
        case "use_mmap":
            return [(_C.load_mode, "auto" if value else "none")]
        case "draft_num_predict" if value > 0:
            return [(_C.speculation, "mtp"), (_C.draft_length, value)]
        case "draft_num_predict":
            return [(_C.speculation, "off")] if value == 0 else []
    return [(_BY_NAME[name], value)]


def resolve(server: ModelConfig, model: Model, request: ModelConfig = NO_CONFIG) -> ModelConfig:
    """Returns all that is asked of a model, with the winner of each setting last.

    `Source` is the order of precedence. The choices that lose are kept, since the preset rules
    look at them.
    """
    parameters = dict(model.instructions.parameters)
    if model.draft:
        parameters.setdefault("draft_num_predict", _DEFAULT_DRAFT_LENGTH)
    stored = dict(model.settings)
    if any(choice.source is Source.EXTRA_ARGS for choice in server.choices):
        stored.pop("EXTRA_ARGS", None)  # A preset file's replaces the model's as a whole.
    of_ollama = (*_from_modelfile(model, parameters), *request.choices)
    if request.request_context:
        stored.pop("CTX", None)  # The model's key for `context` yields to a request's `num_ctx`.
    if server.speculation == "off":  # Only a key may turn on what STOKER_SPEC turns off.
        of_ollama = tuple(c for c in of_ollama if c.setting is not _C.speculation)
    flags = server.engine_flags or NO_FLAGS
    keys = from_preset(stored, Source.MODEL, flags)
    options = [Option(words[0], words[1:], "in --models-preset") for words in model.section]
    section = from_section(options, flags)
    config = by_precedence((*of_ollama, *keys.choices, *section.choices, *server.choices))
    smallest = _SMALLEST_CONTEXT_WITH_IMAGES if model.projector else _SMALLEST_CONTEXT
    if (asked := config.choice(_C.request_context)) and asked.value < smallest:
        return config.put(replace(asked, value=smallest))
    return config


def _from_modelfile(model: Model, parameters: Options) -> Iterator[Choice[Any]]:
    yield from _from_options(parameters, Source.MODEL)
    if model.draft and parameters["draft_num_predict"]:
        yield Choice(_C.draft_name, str(model.draft), Source.MODEL, "the Modelfile's draft")
    for path in map(str, model.adapters):
        value = f'"{path}"' if "," in path else path  # The engine reads it as a line of CSV.
        yield unread_choice("--lora", value, Source.MODEL, "the model's adapter")


def for_server(settings: Settings, engine: Engine, *sources: ModelConfig) -> ModelConfig:
    """Returns what a server asks of every model. A flag that the engine lacks is refused now."""
    config = by_precedence(c for part in (from_settings(settings), *sources) for c in part.choices)
    given = config.only(lambda choice: choice.source >= Source.VARIABLE and not is_key(choice))
    return replace(config, engine_flags=checked(given, engine).engine_flags)


def from_settings(settings: Settings) -> ModelConfig:
    """Reads what Ollama's variables, and stoker's own, ask of every model."""
    attention = {None: "", True: "on", False: "off"}[settings.flash_attention]
    rows: tuple[tuple[str, Setting[Any], object, str], ...] = (
        ("CONTEXT_LENGTH", _C.request_context, settings.context_length, ""),
        ("NUM_PARALLEL", _C.slots, settings.num_parallel, "--parallel"),
        ("FLASH_ATTENTION", _C.flash_attention, attention, "--flash-attn"),
        ("KV_CACHE_TYPE", _C.key_type, settings.kv_cache_type, "--cache-type-k"),
        ("KV_CACHE_TYPE", _C.value_type, settings.kv_cache_type, "--cache-type-v"),
        ("SCHED_SPREAD", _C.split_mode, settings.spreads_over_gpus and "layer", "--split-mode"),
        ("LLM_LIBRARY", _C.devices, settings.is_cpu_only and ("none",), "--device"),
    )
    config = config_of(
        Choice(setting, value, Source.OLLAMA_VARIABLE, f"OLLAMA_{name}", flag)
        for name, setting, value, flag in rows
        if value
    )
    if not settings.load_guard:
        config = config.add(Choice(_C.load_guard, False, Source.VARIABLE, "STOKER_LOAD_GUARD"))
    if not settings.speculates:
        config = config.add(Choice(_C.speculation, "off", Source.VARIABLE, "STOKER_SPEC"))
    return config


@lru_cache(maxsize=8)
def grammar(engine_flags: Flags) -> Flags:
    """Returns the flags that a command line may hold: this engine's, older ones' and stoker's."""
    known = (setting.flag for setting in SETTINGS if setting.flags)
    return Flags([*known, *_RETIRED, *engine_flags, *OWN_FLAGS])


def parse_command_line(
    words: Sequence[str], environ: Mapping[str, str], engine_flags: Flags
) -> tuple[list[Option], list[Option]]:
    """Returns the options of the variables that no flag overrides, and those of the flags."""
    flags = grammar(engine_flags)
    given = parse_words(words, flags)
    overridden = {name for option in given for name in flags.spellings(option.flag)}
    inherited = [o for o in parse_variables(environ, flags) if o.flag not in overridden]
    refuse_unoffered([*inherited, *given], engine_flags)
    return inherited, given


def parse_extra_args(preset: Preset, engine_flags: Flags) -> list[Option]:
    try:
        options = parse_words(split_words(preset.get("EXTRA_ARGS", "")), grammar(engine_flags))
        refuse_unoffered(options, engine_flags)
    except InputError as error:
        raise InputError(f"EXTRA_ARGS: {error}") from error
    return [Option(option.flag, option.values, "EXTRA_ARGS") for option in options]


def from_preset(preset: Preset, source: Source, engine_flags: Flags) -> ModelConfig:
    for name in preset.keys() & STRICT_KEYS.keys():
        if fault := value_fault(name, tidy_value(name, preset[name])):
            raise InputError(fault)
    extra = from_flags(parse_extra_args(preset, engine_flags), Source.EXTRA_ARGS, engine_flags)
    return from_keys(preset, source).add(*extra.choices)


def from_section(options: Sequence[Option], engine_flags: Flags) -> ModelConfig:
    config = from_flags((o for o in options if o.flag != KEEP_ALIVE), Source.SECTION, engine_flags)
    if option := last(options, KEEP_ALIVE):
        return config.add(_parsed(_C.keep_alive, option, Source.SECTION))
    return config


def from_flags(options: Iterable[Option], source: Source, engine_flags: Flags) -> ModelConfig:
    """Reads llama-server's flags or variables, but for those that concern the server."""
    for_engine = (option for option in options if option.flag not in OWN_FLAGS)
    config = config_of(read_option(option, source, engine_flags) for option in for_engine)
    # Some engines find an empty stop word everywhere, and so write nothing.
    return _with_load_mode(config.only(lambda c: (c.setting, c.value) != (_C.stop, ("",))))


def read_option(option: Option, source: Source, engine_flags: Flags) -> Choice[Any]:
    spellings = engine_flags.spellings(option.flag)
    setting = next(filter(None, map(_BY_FLAG.get, (option.flag, *spellings))), None)
    if setting is None:
        return Choice(unread_setting(*spellings), option.words, source, option.origin, option.flag)
    if setting.type is SWITCH:
        listed = engine_flags.get(option.flag)
        is_off = option.flag in (*setting.flag.negations, *(listed.negations if listed else ()))
        return Choice(setting, not is_off, source, option.origin, option.flag)
    return _parsed(setting, option, source)


def _parsed(setting: Setting[Any], option: Option, source: Source) -> Choice[Any]:
    text = " ".join(option.values) if option.values else "on"  # -fa was once a bare switch.
    try:
        return Choice(setting, setting.type.parse(text), source, option.origin, option.flag)
    except ValueError:
        raise InputError(f"{option.named} is {text!r}. Give {setting.type.expected}.") from None


def _with_load_mode(config: ModelConfig) -> ModelConfig:
    switches = (_C.mlock, _C.mmap, _C.direct_io)
    given = [choice for choice in config.choices if choice.setting in switches]
    if not given or config.has(_C.load_mode):
        return config.without(*switches)
    if config.mlock:
        mode = "mmap+mlock" if config.mmap else "mlock"
    else:
        mode = "dio" if config.direct_io else "mmap" if config.mmap else "none"
    return config.without(*switches).add(
        Choice(_C.load_mode, mode, given[-1].source, given[-1].reason)
    )
