"""A model that only Ollama's engine reads. That engine is a script around the embedded one."""

import os
import shlex

import pytest

from stoker.engine.programs import embedded_program
from tests.support.commands import stoker
from tests.support.engines import write_program
from tests.support.ggufs import gguf
from tests.support.requests import user
from tests.support.server import serving

METADATA = {
    "general.architecture": "gemma3",
    "gemma3.block_count": 1,
    "gemma3.context_length": 512,
    "gemma3.embedding_length": 64,
    "gemma3.attention.head_count": 1,
}
ASK = {"model": "theirs", "messages": user("Hi"), "max_tokens": 1}


@pytest.fixture(autouse=True)
def theirs(tmp_path):
    tensors = [("token_embd.weight", 0), ("v.blk.0.attn_k.weight", 0)]
    (tmp_path / "theirs.gguf").write_bytes(gguf(METADATA, tensors))
    stoker("import", tmp_path / "theirs.gguf", "theirs")


def test_without_that_engine_the_gguf_to_pull_is_named(home):
    with serving() as server:
        refusal = server.call("/v1/chat/completions", ASK)
        if "Loading" in server.log:
            pytest.skip("Ollama is installed on this machine")
    assert "hf.co/ggml-org/gemma-3-4b-it-GGUF" in refusal.error
    assert not list(home.glob("logs/launch-*"))


def test_an_installed_ollama_lends_its_engine(tmp_path, models):
    real = shlex.join(embedded_program().command)
    script = f"""#!/bin/sh
echo "$GGML_BACKEND_PATH $*" >> {tmp_path}/runs
case "$1" in -m) exec {real} "$@" -m {models["chat"].weights[0]} --mmproj "" ;; esac
exec {real} "$@"
"""
    write_program(tmp_path / "lib/ollama/llama-server", script)
    library = write_program(tmp_path / "lib/ollama/cuda_v13/libggml-cuda.so", "")
    command = write_program(tmp_path / "bin/ollama", "")
    with serving(env={"PATH": f"{command.parent}{os.pathsep}{os.environ['PATH']}"}) as server:
        reply = server.call("/v1/chat/completions", ASK)
        assert reply.status == 200, reply.text
        assert f"It runs on {tmp_path}/lib/ollama/llama-server" in server.log
    *probes, launch = map(str.split, (tmp_path / "runs").read_text().splitlines())
    assert [str(library), "--list-devices"] in probes
    assert launch[:2] == ["-m", launch[launch.index("--mmproj") + 1]]
