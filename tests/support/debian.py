"""Programs from Debian's packages, unpacked once into the tests' cache, which takes no root."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.models import TEST_CACHE, filling_cache


def debian_program(name, package):
    """Returns the program on PATH, or else the one in Debian's package."""
    return shutil.which(name) or unpacked(package) / "usr/bin" / name


def unpacked(package, *, with_libraries=False):
    """A root with the package's files, and if asked those that it needs and this machine lacks."""
    root = TEST_CACHE / package
    with filling_cache(package):
        if not root.exists():
            _unpack(package, root, with_libraries)
    return root


def _unpack(package, root, with_libraries):
    if not shutil.which("apt-get"):
        _give_up(f"{package} is not on PATH, and there is no apt-get to fetch it with")
    install = ["install", "--download-only", "--no-install-recommends", "-y"]
    with tempfile.TemporaryDirectory(dir=TEST_CACHE) as folder:
        for name in ("lists", "archives"):
            Path(folder, name, "partial").mkdir(parents=True)
        own = (f"Dir::State::Lists={folder}/lists", f"Dir::Cache={folder}", "Debug::NoLocking=1")
        apt = ["apt-get", *(word for option in own for word in ("-o", option))]
        for step in (["update"], [*(install if with_libraries else ["download"]), package]):
            result = subprocess.run([*apt, *step], cwd=folder, capture_output=True, text=True)
        if result.returncode:
            _give_up(f"apt-get cannot fetch {package}: {result.stderr.strip()}")
        for archive in list(Path(folder).rglob("*.deb")):
            subprocess.run(["dpkg", "-x", archive, f"{folder}/root"], check=True)
        Path(folder, "root").replace(root)


def _give_up(reason):
    """Fails in CI on Linux, where a skip would pass a run that tested no browser or registry."""
    is_required = os.environ.get("CI") and sys.platform == "linux"
    (pytest.fail if is_required else pytest.skip)(reason)
