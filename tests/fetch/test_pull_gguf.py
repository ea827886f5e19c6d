import shutil
import subprocess
import time
from types import SimpleNamespace

import pytest

from stoker.download.transfer import bytes_kept
from stoker.errors import NotFoundError, StokerError
from stoker.fetch.pull import obtain, pull_model
from stoker.gguf.model import find_shards
from stoker.models.store import Store
from stoker.models.verification import verify
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.commands import STOKER, stoker
from tests.support.ggufs import model, projector, shards
from tests.support.hub import FileHost, contents, fill_cache, serving, sha256
from tests.support.server import serving as stoker_server
from tests.support.transfers import Reports, large_model

FILES = {
    "README.md": b"text",
    "m-Q4_K_M.gguf": model(1),
    "m-Q4_K.gguf": model(2),
    **shards("Q8_0/m b-Q8_0"),
    "mmproj-m-f16.gguf": projector(1),
    "mmproj-m-f32.gguf": projector(2),
}
LARGE = model(elements=2**20)


def pull(reference="hf.co/Org/Repo", **options):
    return pull_model(reference, load_settings(), ignore_progress, **options)


def get(reference="hf.co/Org/Repo", **options):
    return obtain(reference, load_settings(), ignore_progress, **options)


def stored():
    return Store(load_settings().paths).models()


def start_pull(name):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*STOKER, "pull", name], text=True, **pipes)


def free_space(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))


@pytest.mark.parametrize("is_mirror", [False, True])
def test_pulls_the_default_with_its_projector(hub, home, cache, is_mirror):
    hub.is_mirror = is_mirror
    commit = hub.push("Org/Repo", FILES)

    pulled = pull("https://huggingface.co/Org/Repo")

    assert pulled.name == "hf.co/Org/Repo:latest"
    assert [path.read_bytes() for path in pulled.weights] == [model(1)]
    assert pulled.projector.read_bytes() == projector(1)
    assert hub.downloaded == ["m-Q4_K_M.gguf", "mmproj-m-f16.gguf"]
    assert all(f"/{commit}/" in r.path for r in hub.requests if "/resolve/" in r.path)
    assert list((home / "models/work").iterdir()) == []
    assert not cache.exists()


def test_the_fake_hub_satisfies_the_real_client(hub, cache):
    from huggingface_hub import HfApi

    commit = hub.push("Org/Repo", FILES)
    api = HfApi(endpoint=hub.url)
    info = api.model_info("Org/Repo", files_metadata=True)
    tree = list(api.list_repo_tree("Org/Repo", recursive=True))[1:]
    assert info.sha == commit
    assert [(s.rfilename, s.size, s.lfs) for s in info.siblings] == [
        (entry.path, entry.size, entry.lfs) for entry in tree
    ]


def test_pulls_shards_from_a_subfolder(hub):
    hub.push("Org/Repo", FILES)
    pulled = pull("hf.co/org/repo:q8_0")
    assert [path.read_bytes() for path in find_shards(pulled.weights[0])] == list(
        shards("m").values()
    )


def test_a_large_file_comes_in_ranges_and_is_reported_by_its_digest(hub):
    hub.push("Org/Repo", {"m.gguf": large_model()})
    hub.cdn.faults = [None, "cut", 403]
    pulled = pull_model("hf.co/Org/Repo", load_settings(), reports := Reports())
    assert pulled.weights[0].read_bytes() == large_model()
    assert len({request.headers["Range"] for request in hub.cdn.requests}) == 5
    digest, size = f"sha256:{sha256(large_model())}", len(large_model())
    assert (digest, size, size) in [(p.digest, p.completed, p.total) for p in reports]


def test_nothing_is_downloaded_twice(hub):
    hub.push("Org/Repo", FILES)
    first = pull()
    hub.requests.clear()
    assert get("huggingface.co/org/repo").identity == first.identity
    assert hub.requests == []
    assert pull().identity == pull("hf.co/Org/Repo:Q4_K_M").identity == first.identity
    pull("hf.co/Org/Repo:Q4_K")
    assert hub.downloaded == ["m-Q4_K.gguf"]


def test_pull_follows_the_repository_and_a_revision_holds_it_back(hub):
    commit = hub.push("Org/Repo", {"m.gguf": model(1)})
    old = pull()
    hub.push("Org/Repo", {"m.gguf": model(2)})
    hub.push("Org/Repo", {"m.gguf": model(3)}, branch="refs/pr/1")
    assert pull().weights[0].read_bytes() == model(2)
    assert not old.weights[0].exists()
    assert pull(revision="refs/pr/1").weights[0].read_bytes() == model(3)
    assert pull(revision=commit).identity == old.identity
    with pytest.raises(NotFoundError, match="no revision v9"):
        pull(revision="v9")


def test_obtain_takes_a_file_and_can_stay_offline(hub):
    hub.push("Org/Repo", FILES)
    with pytest.raises(NotFoundError, match="stoker pull"):
        get(offline=True)
    assert hub.requests == []
    pulled = get(file="Q8_0/m b-Q8_0-00001-of-00003.gguf")
    assert len(pulled.weights) == 3
    assert get(file="Q8_0/m b-Q8_0-00001-of-00003.gguf", offline=True) == pulled


def test_obtain_repairs_a_model_whose_blob_is_gone(hub):
    hub.push("Org/Repo", FILES)
    pull().weights[0].unlink()
    assert get().weights[0].read_bytes() == model(1)


@pytest.mark.parametrize(
    ("files", "tag", "named"),
    [
        (FILES, ":Q5_K_M", "has no Q5_K_M. Choose one of: Q4_K, Q4_K_M, Q8_0"),
        ({"pytorch_model.bin": b"x"}, "", "has no GGUF model, and no safetensors"),
        ({"../out.gguf": model(), "/out.gguf": model()}, "", "has no GGUF model"),
        (dict(list(shards("m").items())[:2]), "", "Missing shard: .* m-00003-of-00003"),
    ],
)
def test_says_what_the_repository_lacks(hub, files, tag, named):
    hub.push("Org/Repo", files)
    with pytest.raises(StokerError, match=named):
        pull(f"hf.co/Org/Repo{tag}")
    assert hub.downloaded == []


def test_a_broken_upload_is_named_and_not_kept(hub, home):
    hub.push("Org/Repo", {"m.gguf": model()[:-1]})
    with pytest.raises(StokerError, match=r"^hf\.co/Org/Repo/m\.gguf is truncated"):
        pull()
    assert (stored(), list((home / "models/work").iterdir())) == ([], [])


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_damaged_download_is_not_stored(hub, is_mirror):
    hub.is_mirror = is_mirror
    hub.push("Org/Repo", FILES)
    hub.cdn.faults = ["corrupt"]
    with pytest.raises(StokerError, match="fails its checksum"):
        pull()
    assert stored() == []
    assert pull().weights[0].read_bytes() == model(1)


def test_space_for_all_files_is_checked_before_any_download(hub, monkeypatch):
    hub.push("Org/Repo", FILES)
    free_space(monkeypatch, len(model()) + len(projector()) - 1)
    with pytest.raises(StokerError, match=r"needs .* Free some space"):
        pull()
    assert hub.downloaded == []


@pytest.mark.parametrize(
    ("access", "named"), [("gated", "is gated. Ask for access"), ("private", "if it is private")]
)
@pytest.mark.parametrize("source", ["variable", "argument", "file"])
def test_a_token_opens_a_repository(hub, monkeypatch, tmp_path, access, named, source):
    hub.push("Org/Repo", FILES, access=access)
    with pytest.raises(StokerError, match=f"{named}.*HF_TOKEN"):
        pull()
    if source == "variable":
        monkeypatch.setenv("HF_TOKEN", hub.token)
    if source == "file":
        (tmp_path / "token").write_bytes(f"{hub.token}\r\n".encode())
    assert get(token=hub.token if source == "argument" else None) == stored()[0]
    assert [request.headers.get("Authorization") for request in hub.cdn.requests] == [None, None]


def test_a_saved_token_that_is_not_utf8_is_named(hub, tmp_path):
    (tmp_path / "token").write_text(hub.token, encoding="utf-16")
    with pytest.raises(StokerError, match=r"token is not UTF-8 text.*hf auth login"):
        pull()


def test_names_the_cause_when_the_hub_does_not_help(hub, monkeypatch):
    with pytest.raises(NotFoundError, match=r"no repository Org/Repo .* Check the spelling"):
        pull(token=hub.token)
    with pytest.raises(StokerError, match="does not accept your token"):
        pull(token="hf_wrong")
    with serving(FileHost({"api/models/Org/Repo": b"<html>Sign in"})) as portal:
        monkeypatch.setenv("HF_ENDPOINT", f"{portal.url}/")
        with pytest.raises(StokerError, match="did not answer as Hugging Face does"):
            pull()
        portal.faults = [429] * 4
        with pytest.raises(StokerError, match="limiting your requests"):
            pull()
    with pytest.raises(StokerError, match="Check the network"):
        pull()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(StokerError, match="HF_HUB_OFFLINE is set"):
        pull()


@pytest.mark.parametrize("links", [True, False])
def test_a_model_in_the_hub_cache_is_copied_and_outlives_it(hub, cache, links):
    commit = hub.push("Org/Repo", FILES)
    fill_cache(cache, "Org/Repo", FILES, commit=commit, links=links)
    pulled = pull()
    shutil.rmtree(cache)
    assert (pulled.origin, pulled.weights[0].read_bytes()) == ("store", model(1))
    assert hub.downloaded == []


def test_a_pull_repairs_what_verify_found_in_the_cache_or_the_store(hub, cache):
    commit = hub.push("Org/Repo", {"m-Q4_0.gguf": model(1)})
    snapshot = fill_cache(cache, "Org/Repo", {"m-Q4_0.gguf": model(1)}, commit=commit)
    name, weights = "hf.co/Org/Repo:Q4_0", snapshot / "m-Q4_0.gguf"
    for _ in ("the cache", "the store"):
        weights.write_bytes(model(2))
        [verdict] = verify(Store(load_settings().paths), None, ignore_progress)
        assert (verdict.state, f"`stoker pull {name}`" in verdict.detail) == ("damaged", True)
        [weights] = pull(name).weights
        assert weights.read_bytes() == model(1)


def test_only_what_the_hub_cache_lacks_is_downloaded(hub, cache):
    hub.push("Org/Repo", FILES)
    fill_cache(cache, "Org/Repo", {"m-Q4_K_M.gguf": model(1), "mmproj-m-f16.gguf": projector(9)})
    before = contents(cache)

    pulled = pull()

    assert hub.downloaded == ["mmproj-m-f16.gguf"]
    assert (pulled.weights[0].read_bytes(), pulled.projector.read_bytes()) == (
        model(1),
        projector(1),
    )
    assert "Another copy" in stoker("rm", "hf.co/Org/Repo").stderr
    assert contents(cache) == before


def test_resumes_after_a_kill(hub, home, monkeypatch):
    hub.push("Org/Repo", {"m.gguf": LARGE})
    hub.cdn.faults = ["stall"]
    kept = len(LARGE) // 2 * 15 // 16
    with start_pull("hf.co/Org/Repo") as process:
        deadline = time.monotonic() + 60
        while sum(bytes_kept(path.with_suffix("")) for path in home.rglob("*.partial")) < kept:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        process.kill()
    assert stored() == []

    free_space(monkeypatch, len(LARGE) - kept)
    assert pull().weights[0].read_bytes() == LARGE
    assert int(hub.cdn.requests[-1].headers["Range"].removeprefix("bytes=")[:-1]) >= kept


def test_two_pulls_of_one_file_download_it_once(hub):
    hub.push("Org/Repo", {"m-Q4_0.gguf": LARGE})
    hub.cdn.faults = ["stall"]
    with start_pull("hf.co/Org/Repo") as first:
        assert hub.cdn.stalled.wait(60)
        with start_pull("hf.co/Org/Repo:Q4_0") as second:
            assert any(line.startswith("Waiting for another stoker") for line in second.stderr)
            hub.cdn.resume.set()
            output, progress = first.communicate()
            second.communicate()
    assert (first.returncode, second.returncode, len(hub.cdn.requests)) == (0, 0, 1)
    assert output == "Pulled hf.co/Org/Repo:latest (4.0 MiB)\n"
    assert "Downloading m-Q4_0.gguf: 4.0 MiB of 4.0 MiB" in progress
    assert [found.weights[0].read_bytes() == LARGE for found in stored()] == [True, True]


@pytest.mark.full
def test_serve_pulls_what_hf_names_and_answers(hub, models):
    hub.push("Org/Repo", {"m-Q8_0.gguf": models["chat"].weights[0].read_bytes()})
    with stoker_server("-hf", "Org/Repo:q8_0", "-c", 512) as server:
        body = {"prompt": "The capital of France is", "temperature": 0, "n_predict": 1}
        assert server.call("/completion", body).json["content"] == " Paris"
