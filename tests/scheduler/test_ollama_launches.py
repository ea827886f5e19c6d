"""Plans from Ollama's parameters and variables, for real models on described machines."""

from dataclasses import replace

import pytest

from stoker.engine.registry import Engines
from stoker.errors import InputError
from stoker.inference.sampling import OLLAMA_DEFAULTS, bounded, sampling_defaults
from stoker.launch.config import ModelConfig, Source
from stoker.launch.flags import NO_FLAGS, Option
from stoker.launch.gather import plan_model
from stoker.launch.sources import for_server, from_flags, resolve
from stoker.models.model import ModelfileInstructions
from stoker.scheduler.launch import LoadOptions, LoadRequest
from stoker.settings import load_settings, parse_address
from stoker.units import GIB
from tests.support.planning import flags_of


@pytest.fixture
def plan(models, models_home):
    def planned(parameters=(), *, own=(), request=(), flags=(), vram=None, **variables):
        settings = load_settings({"STOKER_HOME": str(models_home), **variables})
        instructions = ModelfileInstructions(parameters=dict(parameters))
        model = replace(models["chat"], instructions=instructions, settings=dict(own))
        engine = Engines(settings).current()
        server = for_server(settings, engine, from_flags(flags, Source.FLAG, NO_FLAGS))
        config = LoadRequest.of(model, LoadOptions(options=dict(request)), server).config
        return plan_model(model, config, engine, settings, vram=vram, ram=16 * GIB)

    return planned


def line(launch):
    return " ".join(flags_of(launch)) + " "


def test_each_source_of_a_context_beats_the_one_before(plan):
    sources = {
        "OLLAMA_CONTEXT_LENGTH": "512",
        "parameters": {"num_ctx": 768},
        "own": {"CTX": "1024"},
        "request": {"num_ctx": 1280},
        "flags": (Option("--ctx-size", ("1536",)),),
    }
    contexts = [plan(**dict(list(sources.items())[:count])).padded_context for count in range(6)]
    assert contexts == [8192, 512, 768, 1024, 1280, 1536]


def test_num_ctx_is_for_each_request_and_ends_at_the_trained_length(plan):
    launch = plan({"num_ctx": 1000}, OLLAMA_NUM_PARALLEL="3")
    assert (launch.padded_context, launch.slots, launch.context_per_request) == (3072, 3, 1024)
    assert plan({"num_ctx": 10**6}).padded_context == 8192
    with pytest.raises(InputError, match="num_ctx is -5"):
        plan(request={"num_ctx": -5})


def test_parameters_become_flags(plan):
    parameters = {"num_batch": 64, "num_thread": 1, "num_gpu": 3, "main_gpu": 1, "use_mmap": False}
    on_cards = line(plan(parameters, vram=[8 * GIB, 8 * GIB]))
    for words in ("-t 1", "-b 64 -ub 64", "-ngl 3", "--main-gpu 1", "--load-mode none"):
        assert f" {words} " in on_cards
    assert line(plan({"num_gpu": 3, "main_gpu": 1})) == line(plan())


def test_variables_become_flags(plan):
    cards = [8 * GIB, 8 * GIB]
    words = line(plan(OLLAMA_FLASH_ATTENTION="true", OLLAMA_KV_CACHE_TYPE="Q8_0"))
    assert "--flash-attn on --cache-type-k q8_0 --cache-type-v q8_0" in words
    assert "--tensor-split" not in line(plan(vram=cards))
    assert "--tensor-split" in line(plan(vram=cards, OLLAMA_SCHED_SPREAD="1"))
    assert "--device none" in line(plan(vram=cards, OLLAMA_LLM_LIBRARY="cpu_avx2"))
    roomy, tight = (plan(vram=cards, OLLAMA_GPU_OVERHEAD=size) for size in ("0", str(GIB)))
    assert roomy.devices[1].capacity - tight.devices[1].capacity == GIB
    with pytest.raises(InputError, match="OLLAMA_KV_CACHE_TYPE"):
        plan(OLLAMA_KV_CACHE_TYPE="q9")


def test_prompts_sampling_and_open_values_do_not_change_the_variant(models):
    plain = models["chat"]
    instructions = ModelfileInstructions(
        system="Be brief.", parameters={"temperature": 0, "num_ctx": 512}
    )
    dressed = replace(plain, instructions=instructions, settings={"TRUNCATE": "on", "TEMP": "1"})
    terms = LoadOptions(options={"num_gpu": -1, "num_thread": 0, "seed": 1})
    variant = LoadRequest.of(plain, LoadOptions(), ModelConfig()).variant
    assert LoadRequest.of(dressed, terms, ModelConfig()).variant == variant
    assert (
        LoadRequest.of(plain, LoadOptions(options={"num_thread": 1}), ModelConfig()).variant
        != variant
    )


def test_sampling_is_layered_and_fit_for_the_engine(models):
    parameters = {"temperature": 0.1, "top_k": 5, "top_p": 0.5, "num_ctx": 512, "stop": ("", "x")}
    model = replace(
        models["chat"],
        instructions=ModelfileInstructions(parameters=parameters),
        settings={"TOP_K": "7"},
    )
    request = {"temperature": 0, "num_predict": -2, "repeat_last_n": -1, "seed": -2}
    fields = sampling_defaults(
        resolve(from_flags([Option("--top-p", ("0.3",))], Source.FLAG, NO_FLAGS), model),
        request,
        defaults=OLLAMA_DEFAULTS,
    )
    expected = {"temperature": 0, "top_k": 7, "min_p": 0, "stop": ["x"], "max_tokens": -1}
    assert {name: fields[name] for name in expected} == expected
    assert not {"top_p", "num_ctx"} & fields.keys()
    assert fields["seed"] > 8192
    assert bounded(fields, 8192)["repeat_last_n"] == 8192


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":8080/", "http://127.0.0.1:8080"),
        ("HTTPS://Example.test/Ollama/", "https://example.test:443/Ollama"),
        ("[::]:1", "http://[::1]:1"),
    ],
)
def test_ollama_host(text, url):
    assert parse_address(text).url == url
