import json
import os
import shutil
from dataclasses import replace

import pytest

from stoker.errors import NotFoundError, StokerError
from stoker.fetch.create import Creation, create_model
from stoker.fetch.importing import import_model
from stoker.gguf.model import find_shards
from stoker.models.manifests import WEIGHTS, Layer
from stoker.models.model import ModelfileInstructions
from stoker.models.store import DamagedModelError, Store
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.commands import stoker
from tests.support.ggufs import model, projector, shards, write_files
from tests.support.hub import sha256
from tests.support.ollama_stores import OllamaFolder, snapshot

WEIGHTS_ONLY = (("model", model()),)
EVERY_LAYER = (
    ("model", model()),
    ("projector", projector()),
    ("adapter", b"adapter"),
    ("draft", model(1)),
    ("template", b"{{ .System }}\r\n{{ .Prompt }}"),
    ("system", b"\xef\xbb\xbfBe\r\nbrief."),
    ("license", b"MIT"),
    ("license", b"Be kind"),
    ("params", {"stop": ["<end>"], "num_ctx": 512, "temperature": 0.5, "mirostat": 1}),
    ("messages", [{"role": "user", "content": "a\r\nb", "images": None}]),
    ("embed", b"obsolete"),
)


def names(store):
    return sorted(model.name for model in store.models())


@pytest.mark.parametrize("layout", ["old", "link", "copy"])
def test_every_layer_is_read_in_place(store, theirs, home, layout):
    manifest = theirs.manifest(*EVERY_LAYER, config={"renderer": "r", "requires": "0.9.0"})
    theirs.name("Team/My-Model/V1", manifest, layout)
    before = snapshot(theirs.root)

    found = store.find("team/my-MODEL:v1")
    assert (found.name, found.origin, found.id) == ("Team/My-Model:V1", "ollama", sha256(manifest))
    assert (*found.weights, found.projector, *found.adapters, found.draft) == tuple(
        theirs.blob_path(data) for _, data in EVERY_LAYER[:4]
    )
    assert found.instructions == ModelfileInstructions(
        template="{{ .System }}\n{{ .Prompt }}",
        system="Be\nbrief.",
        parameters={"stop": ("<end>",), "num_ctx": 512, "temperature": 0.5},
        messages=({"role": "user", "content": "a\nb"},),
        licenses=("MIT", "Be kind"),
        renderer="r",
        requires="0.9.0",
    )
    document = json.loads(manifest)
    assert found.size == sum(x["size"] for x in (*document["layers"], document["config"]))
    assert (store.models(), store.damage()) == ([found], [])
    assert store.export(found.name).manifest == manifest
    assert snapshot(theirs.root) == before
    assert not home.exists()


def test_hosts_are_named_as_ollama_names_them(store, theirs):
    theirs.name("hf.co/Org/Repo-GGUF/Q4_K_M")
    theirs.name("huggingface.co/Org/Other/latest")
    theirs.name("localhost:5000/team/m/v1", layout="link")
    theirs.name("m/.DS_Store")
    expected = ["hf.co/Org/Other:latest", "hf.co/Org/Repo-GGUF:Q4_K_M", "localhost:5000/team/m:v1"]
    assert names(store) == [store.find(name.lower()).name for name in expected] == expected
    assert store.damage() == []


def test_own_names_outrank_the_new_layout_which_outranks_the_old(store, theirs, tmp_path):
    theirs.name("m/latest", theirs.manifest(("model", model(1))))
    theirs.name("M/latest", theirs.manifest(("model", model(2))), "link")
    assert [found.weights[0].read_bytes() for found in store.models()] == [model(2)]
    [path] = write_files(tmp_path, {"m.gguf": model(3)})
    own = import_model(path, "m", load_settings(), ignore_progress)
    assert store.models() == [own] == [store.find("m")]


def test_the_first_of_several_stores_wins(theirs, tmp_path):
    service = OllamaFolder(tmp_path / "service")
    theirs.name("a/latest")
    for name in "ab":
        service.name(f"{name}/latest", service.manifest(("model", model(1))))
    store = Store(replace(load_settings().paths, ollama_stores=(theirs.root, service.root)))
    contents = {found.name: found.weights[0].read_bytes() for found in store.models()}
    assert contents == {"a:latest": model(), "b:latest": model(1)}


def test_a_list_gives_the_best_build_that_was_pulled(store, theirs):
    builds = {
        "mlx": theirs.manifest(("tensor", b"t")),
        "ggml": theirs.manifest(("model", model(1))),
        "llamacpp": theirs.manifest(("model", model(2))),
    }
    listing = theirs.manifest_list(**builds)
    theirs.name("m/latest", listing, "link")
    assert store.find("m").weights[0].read_bytes() == model(2)
    theirs.blob_path(builds["llamacpp"]).unlink()
    assert store.find("m").weights[0].read_bytes() == model(1)
    assert store.copy("m", "n").id == store.find("m").id == sha256(listing)
    assert store.export("n").manifest == builds["ggml"]


def test_old_blob_names_and_shards_are_served(store, theirs):
    parts = shards("x").values()
    theirs.name("m/latest", theirs.manifest(*(("model", part) for part in parts)))
    for blob in list(theirs.root.glob("blobs/*")):
        blob.rename(blob.with_name(blob.name.replace("-", ":")))
    before = snapshot(theirs.root)
    for found in (store.find("m"), store.copy("m", "n")):
        assert [path.read_bytes() for path in find_shards(found.weights[0])] == list(parts)
    assert snapshot(theirs.root) == before


def test_a_model_follows_a_blob_that_ollama_renames(store, theirs):
    theirs.name("m/latest")
    new = theirs.blob_path(model())
    old = new.rename(new.with_name(new.name.replace("-", ":")))
    assert store.find("m").weights == (old,)
    old.rename(new)
    assert store.find("m").weights == (new,)


def _named(*layers, config=None):
    return lambda theirs: theirs.name("bad/latest", theirs.manifest(*layers, config=config))


def _with_blob(change):
    def make(theirs):
        _named(("model", model(9)))(theirs)
        change(theirs.blob_path(model(9)))

    return make


def _edited(old, new):
    return lambda theirs: theirs.name(
        "bad/latest", theirs.manifest(*WEIGHTS_ONLY).replace(old, new)
    )


def _pipe(theirs):
    path = theirs.name("bad/latest")
    path.unlink()
    os.mkfifo(path)


def _dangling(theirs):
    theirs.name("bad/latest", b"{}", "link").resolve().unlink()


DAMAGE = {
    "manifest is damaged": lambda theirs: theirs.name("bad/latest", b'{"layers": ['),
    "over the limit": lambda theirs: theirs.name("bad/latest", b" " * 5_000_000),
    "is not a digest": _edited(b"sha256:", b"sha256:../../"),
    "is not a media type": _edited(b"application/vnd.ollama.image.model", b"weights"),
    "leads to no file": _pipe,
    "latest leads to no file": _dangling,
    "is missing": _with_blob(lambda blob: blob.unlink()),
    "not finished downloading": _with_blob(lambda blob: blob.rename(f"{blob}-partial")),
    "has 4 bytes in place of": _with_blob(lambda blob: blob.write_bytes(b"GGUF")),
    "only for MLX": _named(("tensor", b"t"), ("json", b"{}")),
    "builds for 'mlx'": lambda theirs: theirs.name("bad/latest", theirs.manifest_list(mlx=b"{}")),
    "runs on 'https://ollama.com:443'": _named(config={"remote_host": "https://ollama.com:443"}),
    "params layer is damaged": _named(*WEIGHTS_ONLY, ("params", b"{")),
    '"num_ctx" must be': _named(*WEIGHTS_ONLY, ("params", {"num_ctx": "--lora /etc/passwd"})),
    "messages layer is damaged": _named(*WEIGHTS_ONLY, ("messages", [{"role": 1}])),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_an_unusable_model_is_named_with_its_cause_and_can_be_hidden(store, theirs, cause):
    theirs.name("good/latest")
    DAMAGE[cause](theirs)
    assert names(store) == ["good:latest"]
    with pytest.raises(DamagedModelError, match=f"bad:latest cannot be used: .*{cause}") as raised:
        store.find("bad")
    assert [note.text for note in store.damage()] == [str(raised.value)]
    store.remove("bad")
    assert (names(store), store.damage()) == (["good:latest"], [])


@pytest.mark.parametrize("verb", ["cp", "cp to itself", "create"])
def test_a_model_made_from_ollamas_outlives_ollama(store, theirs, verb):
    theirs.name("m/latest", theirs.manifest(*EVERY_LAYER))
    before, original = snapshot(theirs.root), store.find("m")
    if verb == "create":
        made = create_model("mine", Creation(base="m"), load_settings(), ignore_progress)
    else:
        made = store.copy("m", "mine" if verb == "cp" else "m")
        assert made.id == original.id
    assert (made.identity, made.origin) == (original.identity, "store")
    assert snapshot(theirs.root) == before

    shutil.rmtree(theirs.root)
    assert store.find(made.name).weights[0].read_bytes() == model()
    assert store.find(made.name).projector.read_bytes() == projector()


def test_a_damaged_file_of_ollamas_is_not_copied(store, theirs):
    theirs.name("m/latest")
    theirs.blob_path(model()).write_bytes(model(1))
    with pytest.raises(StokerError, match="does not match its digest"):
        store.copy("m", "mine")
    assert (names(store), list(store.root.glob("blobs/*"))) == (["m:latest"], [])


def test_a_create_copies_only_the_files_that_it_keeps(store, theirs, tmp_path):
    theirs.name("m/latest", theirs.manifest(("model", model()), ("system", b"Be brief.")))
    [path], reports = write_files(tmp_path, {"new.gguf": model(1)}), []
    create_model("mine", Creation("m", {"new.gguf": path}), load_settings(), reports.append)
    assert [report.task for report in reports if report.total] == ["Copying new.gguf"]
    assert store.find("mine").instructions.system == "Be brief."


def test_importing_one_of_ollamas_blobs_leaves_it_untouched(store, theirs):
    theirs.name("m/latest")
    before = snapshot(theirs.root)
    import_model(theirs.blob_path(model()), "mine", load_settings(), ignore_progress)
    assert store.find("mine").weights[0].read_bytes() == model()
    assert snapshot(theirs.root) == before


def test_rm_hides_a_model_until_its_manifest_changes(store, theirs):
    theirs.name("m/latest")
    before = snapshot(theirs.root)
    assert f"Its files remain in {theirs.root}" in stoker("rm", "M").stderr
    assert (store.models(), snapshot(theirs.root)) == ([], before)
    for attempt in (store.find, store.remove):
        with pytest.raises(NotFoundError, match="hid Ollama's model"):
            attempt("m")
    theirs.name("m/latest", theirs.manifest(("model", model(1))))
    assert names(store) == ["m:latest"]


def test_settings_copy_nothing_and_follow_ollamas_pulls(store, theirs):
    theirs.name("My-Model/latest")
    stoker("config", "my-model", "CTX=1024")
    assert not (store.root / "blobs").exists()
    theirs.name("My-Model/latest", theirs.manifest(("model", model(1))))
    [found] = store.models()
    assert (found.weights[0].read_bytes(), found.settings) == (model(1), {"CTX": "1024"})
    assert found == store.find("my-model")
    assert store.copy("my-model", "other").settings == {"CTX": "1024"}

    assert [note.code for note in store.remove("my-model")] == ["still-in-ollama-store"]
    theirs.name("My-Model/latest")
    assert store.find("my-model").settings == {}


def test_settings_stay_with_a_name_that_gets_a_stored_model(store, theirs, tmp_path):
    theirs.name("m/latest")
    store.change_settings("m", {"CTX": "1024"}, reset=False)
    [path] = write_files(tmp_path, {"m.gguf": model(1)})
    assert import_model(path, "m", load_settings(), ignore_progress).settings == {"CTX": "1024"}


def test_damaged_settings_are_named_and_never_passed_over(store, theirs):
    theirs.name("m/latest")
    store.change_settings("m", {"CTX": "1024"}, reset=False)
    [record] = store.root.glob("settings/**/*.json")
    record.write_text("{")
    with pytest.raises(DamagedModelError, match=f"{record} is damaged"):
        store.find("m")


def test_a_pull_can_reuse_only_a_whole_blob(store, theirs):
    theirs.blob(model())
    layer = Layer(WEIGHTS, sha256(model()), len(model()))
    with store.workspace("key", ignore_progress) as workspace:
        assert workspace.reuse(layer).file.read_bytes() == model()
        assert workspace.reuse(replace(layer, size=len(model()) + 1)) is None
        theirs.blob_path(model()).write_bytes(model(1))
        assert workspace.reuse(layer) is None


def test_a_missing_tag_names_those_that_ollama_has(store, theirs):
    theirs.name("m/8b")
    with pytest.raises(NotFoundError, match="stored tags are: 8b"):
        store.find("m")
