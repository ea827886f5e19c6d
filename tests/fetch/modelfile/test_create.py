"""`stoker create`, and what `show` gives back."""

import json

import pytest
from click.testing import CliRunner

from stoker.cli import main
from stoker.gguf.model import model_facts
from stoker.models.store import Store
from stoker.settings import load_settings
from tests.support.checkpoints import write_case
from tests.support.ggufs import model, projector, shards, write_files
from tests.support.models import safetensors_folder

MODELFILE = '''FROM ./m.gguf
TEMPLATE """{{ .System }}
Q: {{ .Prompt }}
A:"""
SYSTEM Café owner
PARAMETER temperature 0.5
PARAMETER stop "Q: "
MESSAGE user Hi
LICENSE MIT
'''


@pytest.fixture
def run(tmp_path, monkeypatch):
    write_files(tmp_path, {"m.gguf": model()})
    monkeypatch.chdir(tmp_path)

    def run(*args, status=0, input=None):
        result = CliRunner().invoke(main, args, input=input, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return run


def create(run, text, name="m", status=0):
    return run("create", name, "-f", "-", input=text, status=status)


def stored(name):
    return Store(load_settings().paths).find(name)


def test_the_same_model_however_it_was_saved(run, tmp_path):
    restyled = MODELFILE.replace("SYSTEM ", "\n\n\tsystem\t").replace("0.5", "0.50  ")
    saved = [
        MODELFILE.encode(),
        MODELFILE.replace("\n", "\r\n").encode("utf-8-sig"),
        MODELFILE.replace("\n", "\r").encode(),
        *(MODELFILE.replace("\n", "\r\n").encode(e) for e in ("utf-16", "utf-16-le", "utf-16-be")),
        restyled.replace("PARAMETER stop", "Parameter  Stop").rstrip().encode(),
    ]
    for number, data in enumerate(saved):
        (tmp_path / "Modelfile").write_bytes(data)
        assert run("create", f"m{number}").stderr.endswith("success\n")
    assert len({stored(f"m{number}").id for number in range(len(saved))}) == 1
    assert run("show", "m1", "--template").stdout_bytes == b"{{ .System }}\nQ: {{ .Prompt }}\nA:"
    assert run("show", "m2", "--system").stdout == "Café owner"
    assert run("show", "m3", "--license").stdout == "MIT\n"
    parameters = run("show", "m4", "--parameters").stdout
    assert parameters == f'{"stop":<30} "Q: "\n{"temperature":<30} 0.5\n'


def test_show_gives_a_modelfile_that_makes_the_same_model(run, tmp_path):
    write_files(tmp_path / "parts", {**shards("big"), "mmproj.gguf": projector()})
    extras = "FLAGS --override-kv 'a=str:b c'\nPRESET kv_type q8_0\n"
    create(run, MODELFILE.replace("./m.gguf", "parts") + extras)
    create(run, run("show", "m", "--modelfile").stdout, "again")
    first, again = stored("m"), stored("again")
    assert (len(again.weights), again.projector is not None) == (3, True)
    assert (again.id, again.settings) == (first.id, first.settings)


def test_a_derived_model_keeps_what_it_does_not_replace(run):
    create(run, MODELFILE)
    create(run, "FROM m\nSYSTEM Pirate\nPARAMETER seed 7", "child")
    child = stored("child").instructions
    assert (child.system, child.template) == ("Pirate", stored("m").instructions.template)
    assert child.parameters == {"temperature": 0.5, "stop": ("Q: ",), "seed": 7}


def test_engine_settings_reach_the_plan(run, models):
    lines = [
        f"FROM {models['chat'].weights[0]}",
        "FLAGS --rope-freq-base 5000 --port 9",
        "PARAMETER swa_full true",
        "PARAMETER --cache-reuse 64",
        "PARAMETER kv_type_k Q8_0",
        "PARAMETER mmap false",
        "PRESET CTX=768",
    ]
    assert "line 2: Not stored" in create(run, "\n".join(lines)).stderr
    assert stored("m").settings == {
        "CTX": "768",
        "EXTRA_ARGS": "--rope-freq-base 5000 --swa-full --cache-reuse 64 --no-mmap",
        "KV_TYPE_K": "q8_0",
    }
    arguments = " ".join(json.loads(run("plan", "m", "--json").stdout)["args"])
    assert all(part in arguments for part in ("--rope-freq-base 5000", "--swa-full", " 768"))
    create(run, lines[0])
    assert stored("m").settings == {}


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("PARAMETER temprature 1", "unknown parameter 'temprature'. Did you mean temperature?"),
        ("PARAMETER numctx 1", "unknown parameter 'numctx'. Did you mean num_ctx?"),
        ("FLAGS --swa-ful", "--swa-full"),
        ("FLAGS --path /", "does not offer --path"),
        ("PRESET KV_TYPE=q9", "KV_TYPE is 'q9'"),
        ("PRESET CTXX=1", "Did you mean CTX?"),
        ("FROM absent.gguf", "There is no file"),
        ("FROM a b", "not a valid model name"),
        ("ADAPTER absent", "There is no file"),
    ],
)
def test_a_fault_names_its_line_and_stores_nothing(run, line, error):
    refusal = create(run, f"FROM m.gguf\n{line}", status=2).stderr
    assert "Modelfile, line 2: " in refusal
    assert error in refusal
    assert Store(load_settings().paths).models() == []


def test_warnings_do_not_stop_it(run):
    assert "line 2: top_p is 40" in create(run, "FROM m.gguf\nPARAMETER top_p 40").stderr
    assert stored("m").instructions.parameters == {"top_p": 40}


def test_without_a_modelfile_the_folder_is_the_model(run, tmp_path):
    run("create", "here")
    assert stored("here").weights[0].read_bytes() == model()
    assert "stoker import" in run("create", "x", "-f", "m.gguf", status=2).stderr
    assert "Cannot read absent" in run("create", "x", "-f", "absent", status=2).stderr
    (tmp_path / "m.gguf").unlink()
    assert "no Modelfile" in run("create", "x", status=2).stderr


def test_a_model_outlives_the_overwriting_of_its_file(run, tmp_path):
    create(run, "FROM m.gguf", "first")
    (tmp_path / "m.gguf").write_bytes(model(2))
    create(run, "FROM m.gguf", "second")
    contents = [stored(name).weights[0].read_bytes() for name in ("first", "second")]
    assert contents == [model(), model(2)]


def test_a_base_may_be_named_like_a_file(run):
    create(run, "FROM m.gguf", "base.gguf")
    create(run, "FROM base.gguf", "child")
    assert stored("child").parent == "base.gguf:latest"


def test_the_model_and_its_draft_are_quantised_apart(run, tmp_path):
    write_case(tmp_path / "source", "llama3")
    run("create", "full", "--experimental", "-f", "-", input="FROM source")
    text = f"FROM full\nDRAFT {stored('full').weights[0]}"
    run("create", "m", "-f", "-", "-q", "q8_0", "--draft-quantize", "q4_K_S", input=text)
    files = (*stored("m").weights, stored("m").draft)
    assert [model_facts([file]).quantization for file in files] == ["Q8_0", "Q4_K_S"]


def test_a_sentence_transformers_folder_keeps_its_pooling(run, models):
    create(run, f"FROM {safetensors_folder('embed')}")
    made, imported = (model_facts(found.weights) for found in (stored("m"), models["embed"]))
    assert (made.kind, made.hparams) == ("embedding", imported.hparams)
