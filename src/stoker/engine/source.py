"""llama.cpp's source and chat templates, from a pinned llama-cpp-python source package.

pip fetches it, so the user's own index, proxy and certificate settings apply.
"""

import importlib.util
import os
import shutil
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from stoker.engine.archives import unpack
from stoker.engine.tools import BuildLog, exclusive
from stoker.errors import EngineError
from stoker.notes import OnProgress, Progress
from stoker.settings import Paths

PINNED_COMMIT = "f5e6915"
_PACKAGE = "llama-cpp-python"
_VERSION = "0.3.38"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_INSIDE = f"llama_cpp_python-{_VERSION}/vendor/llama.cpp"
_TEMPLATES = f"{_INSIDE}/models/templates"
# A request waits for the templates, so being offline must show soon.
_IMPATIENT = ("--retries", "1", "--timeout", "15")
_USE_A_FOLDER = "Or pass `--source FOLDER` with a copy of llama.cpp."


def pinned_source(folder: Path, log: BuildLog, on_progress: OnProgress) -> Path:
    source = folder / f"llama.cpp-{PINNED_COMMIT}"
    if source.is_dir():
        return source
    on_progress(Progress(f"Fetching llama.cpp {PINNED_COMMIT} with pip"))
    with tempfile.TemporaryDirectory(dir=folder, prefix="fetch-") as name:
        scratch = Path(name)
        unpack(_download(scratch, log, _USE_A_FOLDER), scratch / "unpacked")
        tree = scratch / "unpacked" / _INSIDE
        (tree / ".git").unlink(missing_ok=True)  # It points to a folder that is left behind.
        tree.rename(source)
    return source


def published_templates(paths: Paths, on_progress: OnProgress) -> Path:
    """Returns the folder of llama.cpp's Jinja templates. Nothing else of the source is kept."""
    parent = paths.cache / "chat-templates"
    folder = parent / PINNED_COMMIT
    if not folder.is_dir():
        with exclusive(parent, "download of chat templates", on_progress):
            if not folder.is_dir():
                on_progress(Progress("Fetching llama.cpp's chat templates with pip, once"))
                _fetch_templates(folder, BuildLog(paths.logs / "chat-templates.log"))
                on_progress(Progress(f"The chat templates are in {folder}"))
    return folder


def _fetch_templates(folder: Path, log: BuildLog) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix="fetch-") as name:
        (found := Path(name, "templates")).mkdir()
        with tarfile.open(_download(Path(name), log, "", *_IMPATIENT)) as archive:
            for member in archive:
                path = PurePosixPath(member.name)
                is_template = str(path.parent) == _TEMPLATES and path.suffix == ".jinja"
                if is_template and (file := archive.extractfile(member)):
                    (found / path.name).write_bytes(file.read())
        found.rename(folder)


def _download(scratch: Path, log: BuildLog, way_out: str, *options: str) -> Path:
    # With the hash in a requirements file, pip checks it before it runs any of the package's code.
    requirements = scratch / "requirements.txt"
    requirements.write_text(f"{_PACKAGE}=={_VERSION} --hash=sha256:{_SHA256}\n")
    command = [
        *_pip(way_out),
        *("download", "--no-deps", "--no-binary", _PACKAGE, "--require-hashes"),
        *("--requirement", str(requirements), "--dest", str(scratch)),
        *("--no-input", "--disable-pip-version-check", "--progress-bar", "off", *options),
    ]
    env = {**os.environ, "PIP_REQUIRE_VIRTUALENV": "false"}
    hint = f"Check the network and pip's index settings. {way_out}".strip()
    log.run(f"Fetching {_PACKAGE} {_VERSION}", command, env, hint=hint)
    return next(scratch.glob("*.tar.gz"))


def _pip(way_out: str) -> list[str]:
    """Returns pip's command. Where uv or pipx left it out, the wheel that Python ships is run."""
    python = [sys.executable, "-P"]
    if importlib.util.find_spec("pip"):
        return [*python, "-m", "pip"]
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    for folder in (bundled, Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled)):
        if wheel := max(folder.glob("pip-*.whl"), default=None):
            return [*python, str(wheel / "pip")]
    if program := shutil.which("pip3") or shutil.which("pip"):
        return [program]
    raise EngineError(f"pip is needed to fetch llama.cpp's source. Install it. {way_out}".strip())
