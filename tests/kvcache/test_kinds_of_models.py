"""Models whose state cannot be rewound, and launches with more than weights."""

import random
import re

import gguf
import numpy as np
import pytest

from tests.support.architectures import write_models
from tests.support.conversations import Conversation, files, saved, text
from tests.support.server import serving, wait_until

pytestmark = pytest.mark.full

_SLIDING, _HYBRID = "gemma3-dense", "qwen35-dense"
# The generator writes every optional part, which makes embedders that older engines cannot load.
_OPTIONAL = re.compile(r"pooling_type|classifier|^cls\.|^blk\..*scale$")


def _with_vocabulary(source, target):
    """The random-weight models have none, and the engine cannot reply without one."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(
        target, architecture := reader.fields["general.architecture"].contents()
    )
    for name, field in reader.fields.items():
        if name.startswith(architecture) and field.contents() != [] and not _OPTIONAL.search(name):
            value = 2048 if name.endswith(".context_length") else field.contents()
            writer.add_key_value(name, value, field.types[0], *field.types[1:])
    count = next(t.shape[1] for t in reader.tensors if t.name == "token_embd.weight")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(3, count))])
    writer.add_token_types([2, 3, 3, *[6] * (int(count) - 3)])
    for tensor in reader.tensors:
        if not _OPTIONAL.search(tensor.name):
            writer.add_tensor(tensor.name, tensor.data)
    return _written(writer, target)


def _written(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("rewinds", [False, True])
@pytest.mark.parametrize("name", [_SLIDING, _HYBRID])
def test_a_restored_window_or_recurrent_state_goes_on_as_a_resident_one(
    engine, name, rewinds, home, tmp_path
):
    if engine == "old":
        pytest.skip("it cannot load these files")
    model = _with_vocabulary(write_models() / f"{name}.gguf", tmp_path / "model.gguf")
    prompt = random.Random(0).choices(range(32, 127), k=900)
    fields = {"n_predict": 24, "temperature": 0, "ignore_eos": True, "return_tokens": True}

    def complete(server, tokens):
        reply = server.call("/completion", fields | {"prompt": tokens, "n_probs": 1}).json
        logprobs = [token["logprob"] for token in reply["completion_probabilities"]]
        return reply["tokens"], reply["timings"]["cache_n"], logprobs

    with serving("-m", model, "-c", 2048) as server:
        written = complete(server, prompt)[0]
        wait_until(lambda: files(home, "*.json"))
        later = [*prompt, *([] if rewinds else written), 40, 41, 42]
        resident = complete(server, later)
        server.process.kill()
    with serving("-m", model, "-c", 2048) as server:
        restored = complete(server, later)
    assert restored[0] == resident[0]
    # A snapshot holds only the window, so the engine may go on from a checkpoint a little earlier.
    assert min(restored[1], resident[1]) > 800
    assert restored[2] == pytest.approx(resident[2], abs=1e-3)


@pytest.fixture
def adapted(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "adapter.gguf", "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 1)
    for part, shape in (("a", (2, 576)), ("b", (576, 2))):
        writer.add_tensor(f"blk.0.attn_q.weight.lora_{part}", np.full(shape, 0.01, np.float32))
    return "--lora", _written(writer, path)


@pytest.mark.parametrize("cache", ["on", "off"])
@pytest.mark.parametrize("is_global", [False, True])
def test_nothing_computed_at_one_scale_is_used_at_another(engine, start, adapted, is_global, cache):
    def ask(seed, scale):
        scales = [{"id": 0, "scale": scale}]
        if is_global:
            assert server.call("/lora-adapters", scales).status == 200
        return Conversation(seed, words=100, **({} if is_global else {"lora": scales})).turn(server)

    with start(*adapted, STOKER_CACHE=cache) as server:
        ask(0, 1)
        for seed in range(1, 6):
            ask(seed, 0)
        assert ask(0, 0) < 50  # The template's start is shared with the five.
        assert ask(0, 0) > 100
        assert ask(0, 1) == 0


def test_a_snapshot_is_for_the_adapters_and_scales_that_made_it(built_engine, start, adapted):
    half = [{"id": 0, "scale": 0.5}]
    with start(*adapted, STOKER_ENGINE=built_engine) as server:
        Conversation(1).turn(server)
    with start(*adapted, STOKER_ENGINE=built_engine) as server:
        assert Conversation(1, lora=half).turn(server) == 0
        assert Conversation(1).turn(server) > 320
        server.call("/lora-adapters", half)
        assert Conversation(1).turn(server) == 0
    with start(STOKER_ENGINE=built_engine) as server:
        assert Conversation(1).turn(server) == 0


def test_with_a_projector_an_engine_saves_or_is_not_asked_again(engine, models):
    model, talk = models["vision"], Conversation(1, system=text(0, 20))
    launch = ("-m", model.weights[0], "--mmproj", model.projector, "-c", 2048)
    with serving(*launch) as server:
        talk.turn(server)
    was_saved = bool(saved())
    with serving(*launch) as server:
        assert (talk.turn(server) > 320) == was_saved
    assert was_saved or engine == "old"
