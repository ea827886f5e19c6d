import os
import stat
import zipfile

import pytest

from stoker.engine import archives
from stoker.errors import EngineError
from tests.support.releases import tarball


def unpack(tmp_path, data, name="a.tar.gz"):
    (tmp_path / name).write_bytes(data)
    archives.unpack(tmp_path / name, tmp_path / "in/out")
    return tmp_path / "in/out"


def test_a_tarball_keeps_its_links(tmp_path):
    links = {"./d/lib.so": "lib.so.0", "./d/lib.so.0": "lib.so.0.1"}
    folder = unpack(tmp_path, tarball({"./d/lib.so.0.1": b"code"}, links))
    assert (folder / "d/lib.so").read_bytes() == b"code"


def test_a_zip_keeps_links_and_the_executable_bit(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, mode, data in (("bin/x", 0o4755, "code"), ("bin/y", stat.S_IFLNK, "x")):
            info = zipfile.ZipInfo(name)
            info.external_attr = mode << 16
            archive.writestr(info, data)
    archives.unpack(tmp_path / "a.zip", tmp_path / "out")
    assert (tmp_path / "out/bin/y").read_text() == "code"
    assert stat.S_IMODE((tmp_path / "out/bin/x").stat().st_mode) == 0o755


@pytest.mark.parametrize("name", ["../x", "a/../../x", "..\\x", "C:/x", "{}/in/x"])
def test_nothing_lands_outside_the_folder(name, tmp_path):
    name = name.format(tmp_path)
    for data in (tarball({name: b""}), tarball({"link/x": b""}, {"link": name})):
        with pytest.raises(EngineError, match="leads out of its folder"):
            unpack(tmp_path, data)
    assert not (tmp_path / "in/x").exists()


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 100), ("MAX_MEMBERS", 1)])
def test_bounds(limit, value, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, limit, value)
    with pytest.raises(EngineError, match="it is over"):
        unpack(tmp_path, tarball({"a": bytes(60), "b": bytes(60)}))
    assert not (tmp_path / "in/out/b").exists()


@pytest.mark.parametrize("name", ["a.tar.gz", "a.zip"])
@pytest.mark.parametrize("kind", ["empty", "html", "cut"])
def test_damage(name, kind, tmp_path):
    whole = tarball({"a": os.urandom(50_000)})
    data = {"empty": b"", "html": b"<html>", "cut": whole[:20_000]}[kind]
    with pytest.raises(EngineError, match="cannot be unpacked"):
        unpack(tmp_path, data, name)
