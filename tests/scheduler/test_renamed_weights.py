"""A loaded model whose name has come to stand for other weights, or for none."""

from benchmarks.tiny_model import write_tiny_model
from stoker.fetch.importing import import_model
from stoker.models.store import Store
from stoker.notes import ignore_progress
from stoker.settings import load_settings
from tests.support.server import serving, wait_until


def test_what_ps_shows_can_be_unloaded(tmp_path):
    settings, versions = load_settings(), iter(range(1, 99))

    def replace_weights():
        path = write_tiny_model(tmp_path / f"{(version := next(versions))}.gguf")
        path.write_bytes(path.read_bytes()[:-4] + bytes([version, 0, 0, 0]))
        import_model(path, "tiny", settings, ignore_progress)

    def remove():
        Store(settings.paths).remove("tiny")

    def load():
        assert server.call("/api/generate", {"model": "tiny", "keep_alive": -1}).status == 200

    def shown():
        return [model["id"] for model in server.call("/stoker/ps").json["models"]]

    with serving("-t", 1) as server:
        for change, route in (
            (replace_weights, "/api/generate"),
            (replace_weights, "/stoker/stop"),
            (remove, "/stoker/stop"),
            (remove, "/api/chat"),
        ):
            replace_weights()
            load()
            change()
            assert server.call(route, {"model": "tiny:latest", "keep_alive": 0}).status == 200
            assert shown() == []
        assert server.call("/stoker/stop", {"model": "tiny"}).status == 404
        for _ in range(2):
            replace_weights()
            load()
        wait_until(lambda: shown() == [Store(settings.paths).find("tiny").id], 30)
