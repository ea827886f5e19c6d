"""The `convert` extra. It is installed in the cache, so that all other tests run without it."""

import hashlib
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from stoker.convert import inspect_config
from stoker.errors import InputError
from stoker.models.in_place import list_files
from tests.support.checkpoints import checkpoint_files, write_checkpoint
from tests.support.commands import stoker
from tests.support.granite import granite_folder
from tests.support.models import TEST_CACHE, filling_cache

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"
LOCK = PYPROJECT.with_name("requirements-dev.txt")
NAME = "hf.co/Org/Repo"


@pytest.fixture
def extra(home, monkeypatch):
    wanted = tomllib.loads(PYPROJECT.read_text())["project"]["optional-dependencies"]["convert"]
    folder = TEST_CACHE / f"convert-{hashlib.sha256(repr(wanted).encode()).hexdigest()[:12]}"
    with filling_cache(folder.name):
        if not (folder / "source").exists():
            pip = [sys.executable, "-m", "pip", "install", "--upgrade", "--constraint", LOCK]
            subprocess.run([*pip, "--target", folder / "packages", *wanted], check=True)
            (folder / "source").mkdir()
    (home / "cache").mkdir(parents=True)
    (home / "cache/engine-build").symlink_to(folder / "source")
    monkeypatch.setenv("PYTHONPATH", str(folder / "packages"), prepend=os.pathsep)


def granite_files(pattern=""):
    folder = granite_folder()
    return {name: (folder / name).read_bytes() for name in list_files(folder) if pattern in name}


@pytest.mark.parametrize(
    ("architecture", "more", "advises_a_gguf", "names_the_extra"),
    [
        ("GraniteMoeHybridForCausalLM", {}, True, True),
        ("Qwen3ForCausalLM", {"quantization_config": {"quant_method": "fp8"}}, True, True),
        ("Gemma2ForCausalLM", {"quantization_config": {"quant_method": "awq"}}, True, False),
        ("MPNetForMaskedLM", {}, False, True),
        ("OPTForCausalLM", {"quantization": {"bits": 4}}, False, False),
        ("T5ForConditionalGeneration", {"is_encoder_decoder": True}, False, False),
        ("", {"architectures": None}, False, False),
    ],
)
def test_a_refusal_advises_only_what_can_work(architecture, more, advises_a_gguf, names_the_extra):
    with pytest.raises(InputError) as raised:
        inspect_config({"architectures": [architecture]} | more)
    message = str(raised.value)
    assert ("GGUF" in message, ".[convert]" in message) == (advises_a_gguf, names_the_extra)


@pytest.mark.full
def test_granite_is_pulled_and_answers(extra, hub, home):
    hub.push("Org/Repo", granite_files())
    stoker("pull", name := f"{NAME}:Q4_K_M", timeout=900)
    assert json.loads(stoker("show", name, "--json").stdout)["quantization"] == "Q4_K_M"
    assert "Paris" in stoker("run", "--temperature", 0, name, "The capital of France?").stdout
    assert list(home.rglob("*.safetensors*")) == []


@pytest.mark.full
@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("config.json", b"GraniteMoeHybridFor", b"NovelFor", "lacks the architecture 'NovelFor"),
        ("tokenizer.json", b"{1,3}", b"{1,2}", "tokenizer: BPE pre-tokenizer was not recognized"),
    ],
)
def test_what_llama_cpp_lacks_is_refused_before_the_weights(extra, hub, file, old, new, named):
    files = granite_files(".json") | {"model.safetensors": b"x"}
    files["tokenizer_config.json"] = b'{"tokenizer_class": "PreTrainedTokenizerFast"}'
    hub.push("Org/Repo", files | {file: files[file].replace(old, new)})
    refusal = stoker("pull", NAME, status=1, timeout=900).stderr
    assert named in refusal
    assert "GGUF" not in refusal
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.full
def test_a_checkpoints_code_is_not_run(extra, tmp_path):
    """For GLM-4, llama.cpp's converter loads the tokenizer with `trust_remote_code=True`."""
    files = checkpoint_files("llama3", architectures=["Glm4ForCausalLM"], model_type="glm4")
    files["weights"] = {"model.norm.weight": files["weights"]["model.norm.weight"]}
    own_code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    files["tokenizer_config.json"] |= own_code
    files["own.py"] = f"open({json.dumps(str(tmp_path / 'ran'))}, 'w').close()".encode()
    folder = write_checkpoint(tmp_path / "model", files)
    refusal = stoker("import", folder, "mine", status=2, timeout=900).stderr
    assert "llama.cpp's converter cannot read this model's tokenizer" in refusal
    assert not (tmp_path / "ran").exists()
