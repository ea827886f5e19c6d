import json
import os
import time

from tests.support.commands import stoker
from tests.support.ggufs import gguf, model, write_files


def test_import_list_show_and_rm(tmp_path, home):
    first, second = write_files(tmp_path, {"a.gguf": model(1), "b.gguf": model(2)})
    assert stoker("import", first, "Old").stdout == f"Imported Old:latest ({len(model())} B)\n"
    stoker("import", second, "me/new:v2")
    [manifest] = home.glob("models/manifests/*/library/old/*")
    os.utime(manifest, (time.time() - 3 * 86_400,) * 2)

    new, old = json.loads(stoker("list", "--json").stdout)["models"]
    assert (new["name"], old["name"], old["size"]) == ("me/new:v2", "Old:latest", len(model()))
    assert [line.split() for line in stoker("ls", "ol").stdout.splitlines()] == [
        ["NAME", "ID", "SIZE", "MODIFIED"],
        ["Old:latest", old["id"][:12], str(len(model())), "B", "3", "days", "ago"],
    ]
    shown = json.loads(stoker("show", "old", "--json").stdout)
    assert (shown["id"], shown["context_length"], shown["source"]) == (old["id"], 2048, str(first))

    removed = stoker("rm", "old", "absent", "me/new:v2", status=1)
    assert removed.stdout == "deleted 'old'\ndeleted 'me/new:v2'\n"
    assert "'absent:latest' not found" in removed.stderr
    assert json.loads(stoker("list", "--json").stdout) == {"models": []}


def test_list_warns_of_a_damaged_model_and_rm_removes_it(tmp_path, home):
    stoker("import", *write_files(tmp_path, {"m.gguf": model()}), "m")
    next(home.glob("models/manifests/*/*/m/*")).write_text("{")
    assert "`stoker rm m:latest` removes it" in stoker("list").stderr
    stoker("rm", "m")
    assert list(home.glob("models/blobs/*")) == []


def test_show_describes_a_real_model(models_home):
    env = {"STOKER_HOME": models_home}
    rows = {" ".join(line.split()) for line in stoker("show", "chat", env=env).stdout.splitlines()}
    assert {"architecture llama", "parameters 134.52M", "context length 8192"} <= rows
    assert "<|im_start|>" in stoker("show", "chat", "--template", env=env).stdout
    assert stoker("show", "embed", "--template", env=env).stdout == "{{ .Prompt }}"


def test_show_of_a_path_gives_safe_text_and_valid_json(tmp_path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    metadata = {"general.architecture": "a\x1b[2J", "a\x1b[2J.scale": float("inf")}
    [path] = write_files(tmp_path, {"m.gguf": gguf(metadata)})
    assert "\x1b" not in stoker("show", path).stdout
    shown = json.loads(stoker("show", path, "--json").stdout, parse_constant=refuse)
    assert (shown["architecture"], shown["weights"]) == ("a\x1b[2J", [str(path)])


def test_bad_input_exits_with_2_and_a_next_step(tmp_path):
    page, good = write_files(tmp_path, {"page.gguf": b"<!doctype html>", "m.gguf": model()})
    assert "is an HTML page" in stoker("import", page, "m", status=2).stderr
    assert "not a valid model name" in stoker("import", good, "../m", status=2).stderr
    assert "Use hf.co/Org/Repo:Q8_0" in stoker("pull", "Org/Repo:Q8_0", status=2).stderr
