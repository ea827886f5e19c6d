import json
import os
import time

import pytest

from stoker.cli.terminal import decimal_size, from_now
from stoker.client.endpoint import is_this_machine
from stoker.settings import Address
from tests.support.commands import stoker
from tests.support.ggufs import gguf, model, write_files


def test_import_list_show_and_rm(tmp_path, home):
    first, second = write_files(tmp_path, {"a.gguf": model(1), "b.gguf": model(2)})
    imported = stoker("import", first, "Old").stdout
    stoker("import", second, "me/new:v2")
    [manifest] = home.glob("models/manifests/*/library/old/*")
    os.utime(manifest, (time.time() - 3 * 86_400,) * 2)

    new, old = json.loads(stoker("list", "--json").stdout)["models"]
    assert (new["name"], old["name"]) == ("me/new:v2", "Old:latest")
    assert old["size"] > len(model()), "the weights and their config"
    assert imported == f"Imported Old:latest ({old['size']} B)\n"
    assert [line.split() for line in stoker("ls", "ol").stdout.splitlines()] == [
        ["NAME", "ID", "SIZE", "MODIFIED"],
        ["Old:latest", old["id"][:12], str(old["size"]), "B", "3", "days", "ago"],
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
    assert "not a valid model name" in stoker("pull", "a b", status=2).stderr


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (0.5, "Less than a second"),
        (90, "About a minute"),
        (299, "4 minutes"),
        (5000, "About an hour"),
        (47 * 3600, "47 hours"),
        (20 * 86_400, "2 weeks"),
    ],
)
def test_times_are_in_ollamas_words(seconds, words):
    assert from_now(seconds) == f"{words} from now"


def test_sizes_are_in_ollamas_units():
    sizes = (999, 2000, 144_811_976, 4_661_224_676)
    assert list(map(decimal_size, sizes)) == ["999 B", "2 KB", "144 MB", "4.7 GB"]


def test_only_another_machines_address_is_remote():
    for host in ("127.0.0.1", "0.0.0.0", "::1", "localhost", "/run/stoker.sock"):
        assert is_this_machine(Address(host))
    assert not is_this_machine(Address("203.0.113.7"))


def test_help_and_the_verbs_that_are_not_offered():
    assert "Usage: stoker engine list" in stoker("help", "engine", "list").stdout.replace(
        "python -m ", ""
    )
    assert "does not offer `signin`" in stoker("login", status=1).stderr
