"""Every setting is given through every source that can make it, alone and against the others."""

import itertools
import pickle
from dataclasses import dataclass, field, replace

import pytest

from stoker.launch.config import SETTINGS, ModelConfig
from stoker.launch.flags import OWN_FLAGS, read_flags
from stoker.launch.preset.file import PresetFile
from stoker.launch.preset.keys import KEY_OF, KEYS
from stoker.launch.sections import for_engine, parse_sections
from stoker.launch.values import SWITCH
from stoker.models.model import ModelfileInstructions
from stoker.scheduler.launch import LoadOptions, LoadRequest
from stoker.server.config import read_command_line
from stoker.settings import load_settings
from tests.support.planning import DENSE_8B, computer, launch_facts

C = ModelConfig
# Each setting takes the first pair of which every source reads both.
PAIRS = [("16", "32"), ("0.25", "0.5"), ("off", "on"), ("a=CPU", "b=CPU")]
OWN_PAIRS = {
    **dict.fromkeys(
        (C.kv_type, C.key_type, C.value_type, C.draft_key_type, C.draft_value_type),
        ("q8_0", "q4_0"),
    ),
    C.load_mode: ("none", "mlock"),
    C.split_mode: ("none", "row"),
    C.pooling: ("mean", "last"),
    C.tensor_mode: ("tensor", "layer"),
    C.speculation: ("ngram", "mtp"),
    C.draft_sampling: ("probabilistic", "greedy"),
    C.cuda_launch_queues: ("2x", "4x"),
    C.reasoning_effort: ("low", "high"),
}
OLLAMA_OPTIONS = {
    C.request_context: "num_ctx",
    C.batch: "num_batch",
    C.threads: "num_thread",
    C.gpu_layers: "num_gpu",
    C.main_gpu: "main_gpu",
    C.draft_length: "draft_num_predict",
}
OLLAMA_VARIABLES = {
    C.request_context: "OLLAMA_CONTEXT_LENGTH",
    C.slots: "OLLAMA_NUM_PARALLEL",
    C.flash_attention: "OLLAMA_FLASH_ATTENTION",
    C.key_type: "OLLAMA_KV_CACHE_TYPE",
}
# A source reads the first three as `load_mode`, and MMPROJ in a file as the server's --mmproj.
NOT_GIVEN = (C.mlock, C.mmap, C.direct_io, C.projector_name, C.min_context, C.unreadable_keys)


@dataclass
class Given:
    environ: dict = field(default_factory=dict)
    parameters: dict = field(default_factory=dict)
    stored: dict = field(default_factory=dict)
    request: dict = field(default_factory=dict)
    preset: dict = field(default_factory=dict)
    section: list = field(default_factory=list)
    words: list = field(default_factory=list)


def words(setting, text):
    if setting.type is not SWITCH:
        return [setting.flag.names[0], text]
    return list((setting.flag.names if text == "on" else setting.flag.negations)[:1])


def ini_line(setting, text):
    key = "keep-alive" if setting is C.keep_alive else setting.flag.names[0].lstrip("-")
    return f"{key} = {text}"


def sources_of(setting):
    """Weakest first, as docs/configuration.md has them. Each writes into a `Given`."""
    key, option = KEY_OF.get(setting), OLLAMA_OPTIONS.get(setting)
    parameter = option or (setting.name if setting.per_request and setting.flags else None)

    def number(text):
        return (text,) if setting is C.stop else float(text) if "." in text else int(text)

    def extra(text):
        return {"EXTRA_ARGS": " ".join(words(setting, text))}

    rows = {
        "Ollama's variable": (
            name := OLLAMA_VARIABLES.get(setting),
            lambda given, text: given.environ.update({name: text}),
        ),
        "variable": (
            setting.variable,
            lambda given, text: given.environ.update({setting.flag.variable: text}),
        ),
        "Modelfile": (
            parameter,
            lambda given, text: given.parameters.update({parameter: number(text)}),
        ),
        "stored key": (key, lambda given, text: given.stored.update({key: text})),
        "request": (option, lambda given, text: given.request.update({option: int(text)})),
        "preset's key": (key, lambda given, text: given.preset.update({key: text})),
        "stored EXTRA_ARGS": (setting.flags, lambda given, text: given.stored.update(extra(text))),
        "preset's EXTRA_ARGS": (
            setting.flags,
            lambda given, text: given.preset.update(extra(text)),
        ),
        "INI section": (
            setting.flags or setting is C.keep_alive,
            lambda given, text: given.section.append(ini_line(setting, text)),
        ),
        "flag": (setting.flags, lambda given, text: given.words.extend(words(setting, text))),
    }
    return {name: write for name, (applies, write) in rows.items() if applies}


def values_of(setting):
    """Two texts with what each means. A switch that has no flag for off has only one."""
    kinds = [KEYS[KEY_OF[setting]].type] if setting in KEY_OF else []
    kinds += [setting.type] if setting.flags or not kinds else []
    if setting.type is SWITCH and setting.flags and not setting.off:
        return [("on", True)]
    for pair in [OWN_PAIRS[setting]] if setting in OWN_PAIRS else PAIRS:
        try:
            meant = [[kind.parse(text) for text in pair] for kind in kinds]
        except ValueError:
            continue
        return list(zip(pair, meant[0], strict=True))
    raise AssertionError(f"{setting} needs a pair of values")


@pytest.fixture(scope="module")
def resolved(plan):
    model = launch_facts(plan.engine, DENSE_8B, computer(8)).model
    known = read_flags(plan.engine.help)
    lacking = [s.flag for s in SETTINGS if s.flags and s.flag.names[0] not in known]
    usage = "".join(f"{', '.join(flag.spellings)} {flag.hint}\n" for flag in lacking)
    engine = replace(plan.engine, help=f"{plan.engine.help}\n{usage}")

    def resolve(given):
        settings, preset = load_settings(given.environ), PresetFile(given.preset)
        server = read_command_line(given.words, given.environ, settings, engine, preset).models
        instructions = ModelfileInstructions(parameters=given.parameters)
        sections, _ = parse_sections("\n".join(["[m]", *given.section]), "models.ini", engine)
        section = tuple(option.words for option in for_engine(sections["m"]))
        stored = replace(model, settings=given.stored, instructions=instructions, section=section)
        return LoadRequest.of(stored, LoadOptions(options=given.request), server).config

    return resolve


GIVEN = [
    setting
    for setting in SETTINGS
    if setting not in NOT_GIVEN and not any(name in OWN_FLAGS for name in setting.flag.names)
]


@pytest.mark.parametrize("setting", GIVEN, ids=repr)
def test_each_source_makes_the_setting_and_the_stronger_of_two_wins(resolved, setting):
    sources, values = sources_of(setting), values_of(setting)
    assert sources
    for (name, write), (text, meant) in itertools.product(sources.items(), values):
        write(given := Given(), text)
        assert resolved(given).choice(setting).value == meant, name
    for weaker, stronger in itertools.combinations(sources, 2):
        for (losing, _), (winning, meant) in itertools.permutations(values, 2):
            given = Given()
            sources[weaker](given, losing)
            sources[stronger](given, winning)
            assert resolved(given).choice(setting).value == meant, (weaker, stronger)


def test_a_config_is_the_same_on_a_node_of_a_cluster(resolved):
    config = resolved(Given(words=["-c", "512", "--rope-scale", "2"]))
    copy = pickle.loads(pickle.dumps(config))
    assert (copy, copy.context, copy.unread("--rope-scale")) == (config, 512, ["2"])
