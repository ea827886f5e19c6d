"""Files that the engine would load and then answer wrongly with."""

import socket
from dataclasses import replace

import pytest

from stoker.engine.registry import Engines
from stoker.errors import EngineError, InputError
from stoker.launch.config import ModelConfig, Source
from stoker.launch.flags import Option, read_flags
from stoker.launch.gather import plan_model
from stoker.launch.sources import from_flags
from stoker.models.compatibility import check_shareable
from stoker.models.in_place import open_file
from stoker.settings import load_settings
from tests.support.checkpoints import checkpoint_files, write_checkpoint
from tests.support.commands import stoker
from tests.support.converted import TEXTS, converted, engine
from tests.support.ggufs import gguf
from tests.support.planning import flags_of
from tests.support.server import serving

PRE = "tokenizer.ggml.pre=str:llama-bpe"
EOS, EOT = (f"tokenizer.ggml.{key}_token_id=int:128009" for key in ("eos", "eot"))
LLAMA3 = {128001: "<|end_of_text|>", 128006: "<|start_header_id|>", 128009: "<|eot_id|>"}
HEAD = ("cls.weight", "cls.output.weight")
SIZES = {"block_count": 1, "context_length": 512, "embedding_length": 64, "attention.head_count": 1}


@pytest.fixture(scope="module")
def embedded(models_home):
    return Engines(load_settings({"STOKER_HOME": str(models_home)})).current()


@pytest.fixture
def planned(tmp_path, embedded):
    def plan(architecture, keys, tensors=(), options=(), engine=embedded):
        named = {
            key if key.startswith("tokenizer") else f"{architecture}.{key}": value
            for key, value in (SIZES | keys).items()
        }
        listed = [(name, 0) for name in ("token_embd.weight", *tensors)]
        path = tmp_path / "model.gguf"
        path.write_bytes(gguf({"general.architecture": architecture, **named}, listed))
        launch = plan_model(
            open_file(path),
            from_flags(options, Source.FLAG, read_flags(engine.help)),
            engine,
            load_settings(),
        )
        return flags_of(launch)

    return plan


def tokenizer(named=LLAMA3, **keys):
    tokens = [named.get(number, "") for number in range(128010)]
    return {f"tokenizer.ggml.{key}": value for key, value in {"tokens": tokens, **keys}.items()}


def values(words, flag):
    return [words[at + 1] for at, word in enumerate(words) if word == flag]


@pytest.mark.parametrize(
    ("keys", "more", "overrides"),
    [
        ({"eos_token_id": 128001}, {}, [PRE, EOS, EOT]),
        ({"pre": "default", "eos_token_id": 128009}, {}, [PRE]),
        ({"pre": "llama-bpe", "eos_token_id": 128001, "eot_token_id": 128009}, {}, [EOS]),
        ({"pre": "llama-bpe", "eos_token_id": 128009}, {}, []),
        ({"eos_token_id": 128001}, {"tokenizer.chat_template": "{{ eos_token }}"}, [PRE]),
        ({"eos_token_id": 128001}, {"pooling_type": 3}, [PRE]),
        ({"named": {}, "eos_token_id": 128001}, {}, []),
    ],
)
def test_which_llama_3_files_are_corrected(planned, keys, more, overrides):
    assert values(planned("llama", tokenizer(**keys) | more), "--override-kv") == overrides


def test_the_users_own_override_comes_first(planned):
    own = "tokenizer.ggml.pre=str:smaug-bpe"
    words = planned("llama", tokenizer(eos_token_id=128009), (), (Option("--override-kv", (own,)),))
    assert values(words, "--override-kv") == [own, PRE]


def test_an_engine_that_cannot_be_corrected_is_refused(planned, embedded):
    older = replace(embedded, help=embedded.help.replace("--override-kv", "--other"))
    with pytest.raises(EngineError, match=r"without --override-kv.*stoker engine install"):
        planned("llama", tokenizer(), engine=older)
    assert "--override-kv" not in planned("llama", tokenizer(pre="llama-bpe"), engine=older)


@pytest.mark.full
def test_an_early_llama_3_file_is_tokenised_as_a_later_one(tmp_path):
    files = checkpoint_files("llama3", vocab_size=128010, hidden_size=32, tie_word_embeddings=True)
    moved = {text: number for number, text in LLAMA3.items()}
    for token in files["tokenizer.json"]["added_tokens"]:
        token["id"] = moved.get(token["content"], token["id"])
    files["tokenizer_config.json"] |= {"added_tokens_decoder": {}, "eos_token": LLAMA3[128001]}
    del files["chat_template.jinja"]
    files["added_tokens.json"] = moved
    later = converted(write_checkpoint(tmp_path / "model", files)).weights
    early = tmp_path / "early.gguf"
    early.write_bytes(later.read_bytes().replace(b"tokenizer.ggml.pre", b"tokenizer.ggml.xxx", 1))
    asked = {"content": " ".join(TEXTS), "add_special": True}
    with engine(later) as right, engine(early) as wrong:
        expected = right("/tokenize", **asked)["tokens"]
        assert wrong("/tokenize", **asked)["tokens"] != expected
    with serving("-m", early) as server:
        assert server.call("/tokenize", asked).json["tokens"] == expected
        assert server.call("/props").json["eos_token"] == "<|eot_id|>"


def test_yarn_betas_reach_the_engine_unless_the_user_gave_them(planned):
    betas = {"rope.scaling.yarn_beta_fast": 8.0, "rope.scaling.yarn_beta_slow": 2.0}
    own = (Option("--yarn-beta-slow", ("3",)),)
    words = planned("qwen2", {"rope.scaling.type": "yarn", **betas}, (), own)
    assert [values(words, f"--yarn-beta-{name}") for name in ("fast", "slow")] == [["8"], ["3"]]


def types(model, count):
    return {"tokenizer.ggml.model": model, "tokenizer.ggml.token_type_count": count}


@pytest.mark.parametrize(
    ("keys", "tensors", "lack"),
    [
        (types("bert", 2), HEAD[1:], "pooling layer"),
        (types("t5", 1), HEAD[1:], "pooling layer"),
        (types("bert", 2), HEAD, "token types"),
    ],
)
def test_a_bert_reranker_that_would_rank_wrongly_is_refused(planned, keys, tensors, lack):
    with pytest.raises(InputError, match=f"rank wrongly.*{lack}.*stoker pull"):
        planned("bert", keys, tensors)


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors"),
    [
        ("bert", types("t5", 1), HEAD),
        ("bert", types("gpt2", 1), HEAD),
        ("jina-bert-v2", types("gpt2", 2), HEAD[:1]),
        ("qwen3", {"pooling_type": 4}, HEAD[1:]),
    ],
)
def test_other_rerankers_are_served(planned, tmp_path, architecture, keys, tensors):
    assert "--reranking" in planned(architecture, keys, tensors)
    check_shareable(open_file(tmp_path / "model.gguf"))


def test_stokers_own_reranker_is_served_but_not_pushed(models, embedded):
    launch = plan_model(models["rerank"], ModelConfig(), embedded, load_settings())
    assert "--reranking" in flags_of(launch)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        name = f"127.0.0.1:{unused.getsockname()[1]}/me/rerank"
        stoker("import", models["rerank"].weights[0], name)
        refusal = stoker("push", "--insecure", name, status=2).stderr
    assert "rank wrongly" in " ".join(refusal.split())
