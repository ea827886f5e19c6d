"""A store that the real Ollama wrote, and manifests of stoker's in the real Ollama."""

import shutil

import pytest

from stoker.fetch.create import Creation, create_model
from stoker.models.model import ModelfileInstructions
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.commands import stoker
from tests.support.models import safetensors_folder
from tests.support.ollama import real_ollama
from tests.support.ollama_stores import snapshot
from tests.support.server import serving

pytestmark = pytest.mark.full

TEMPLATE = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)
INSTRUCTIONS = f'''
TEMPLATE """{TEMPLATE}"""
SYSTEM You answer briefly.
PARAMETER temperature 0
PARAMETER num_predict 12
PARAMETER stop <|im_end|>
MESSAGE user What is the capital of Italy?
MESSAGE assistant Rome.
LICENSE Free for all.
'''
QUESTION = {"role": "user", "content": "What is the capital of France?"}


def chat(server, name, **fields):
    body = {"model": name, "messages": [QUESTION], "stream": False, **fields}
    reply = server.call("/api/chat", body)
    assert reply.status == 200, reply.text
    return reply.json


def prompt(server, name):
    return chat(server, name, _debug_render_only=True)["_debug_info"]["rendered_template"]


def listing(server):
    return {m["name"]: (m["digest"], m["size"]) for m in server.call("/api/tags").json["models"]}


def test_ollamas_store_is_served_and_left_as_it_was(models, ollama, tmp_path):
    root = tmp_path / "ollama"
    modelfiles = {
        "Team/Chat:v1": f"FROM {models['chat'].weights[0]}{INSTRUCTIONS}",
        "child": "FROM Team/Chat:v1\nSYSTEM You are a geographer.",
        "vision": f"FROM {models['vision'].weights[0]}\nFROM {models['vision'].projector}",
        "embed": f"FROM {models['embed'].weights[0]}",
    }
    with real_ollama(root) as real:
        for name, text in modelfiles.items():
            (tmp_path / "Modelfile").write_text(text)
            ollama(real, "create", name, cwd=tmp_path)
        expected, expected_prompt = listing(real), prompt(real, "child")
    before, env = snapshot(root), {"OLLAMA_MODELS": root}

    with serving(env=env) as server:
        assert listing(server) == expected
        assert prompt(server, "child") == expected_prompt
        assert "Paris" in chat(server, "team/chat:v1")["message"]["content"]
        vectors = server.call("/api/embed", {"model": "embed", "input": "Hello"}).json
        assert len(vectors["embeddings"][0]) == 384
        assert chat(server, "vision", options={"num_predict": 2})["done"]
        assert "vision" in server.call("/api/show", {"model": "vision"}).json["capabilities"]

        stoker("cp", "child", "copy", env=env)
        (tmp_path / "Modelfile").write_text("FROM child\nPARAMETER seed 1")
        stoker("create", "grandchild", env=env, cwd=tmp_path)
        (tmp_path / "Modelfile").write_text(stoker("show", "--modelfile", "child", env=env).stdout)
        ollama(server, "create", "twin", cwd=tmp_path)
        stoker("rm", "child", "embed", env=env)
        left = listing(server)
        assert (left["copy:latest"], len(left)) == (expected["child:latest"], 5)
        for name in ("copy", "grandchild", "twin"):
            assert prompt(server, name) == expected_prompt
    assert snapshot(root) == before


def test_ollama_runs_a_model_that_stoker_exports(models, store, theirs):
    given = ModelfileInstructions(TEMPLATE, "Be brief.", {"temperature": 0, "num_predict": 12})
    creation = Creation(files={"chat.gguf": models["chat"].weights[0]}, instructions=given)
    made = create_model("made", creation, load_settings(), ignore_progress)
    export = store.export("made")
    theirs.name("made/latest", export.manifest)
    (theirs.root / "blobs").mkdir()
    for path in export.blobs.values():
        shutil.copyfile(path, theirs.root / "blobs" / path.name)
    with real_ollama(theirs.root) as real:
        assert listing(real) == {"made:latest": (made.id, made.size)}
        assert "Paris" in chat(real, "made")["message"]["content"]


def test_ollamas_create_sends_safetensors_and_quantises_a_gguf(ollama, store, tmp_path):
    shutil.copytree(safetensors_folder("chat"), tmp_path / "source")
    with serving() as server:
        for name, source, flags in (("full", "./source", ()), ("small", "full", ("-q", "q4_K_M"))):
            (tmp_path / "Modelfile").write_text(f"FROM {source}{INSTRUCTIONS}")
            ollama(server, "create", name, *flags, cwd=tmp_path)
        shown = server.call("/api/show", {"model": "small"}).json
        assert shown["details"]["quantization_level"] == "Q4_K_M"
        assert "Paris" in chat(server, "small")["message"]["content"]
