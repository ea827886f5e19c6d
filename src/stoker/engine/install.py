"""Installing one of llama.cpp's own release archives."""

import ctypes.util
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from stoker.download import bytes_kept, download
from stoker.engine.archives import unpack
from stoker.engine.assets import Package, backends_for, choose_package
from stoker.engine.backends import best_gpu, can_use, has_no_driver
from stoker.engine.cuda import dotted
from stoker.engine.locks import exclusive
from stoker.engine.programs import SERVER
from stoker.engine.registry import Engines
from stoker.engine.releases import Asset, Release, find_release
from stoker.errors import EngineError
from stoker.facts.engine import Engine
from stoker.facts.hardware import Gpu, Hardware
from stoker.facts.reports import OnProgress, Progress
from stoker.files import require_space
from stoker.settings import Settings


class _UnsuitableError(EngineError):
    """This back end's archive does not serve this machine; another's may."""


def install_engine(
    settings: Settings,
    machine: Hardware,
    on_progress: OnProgress,
    *,
    tag: str | None = None,
    backend: str = "auto",
) -> Engine:
    """Installs an engine. Left to itself, it keeps only one that finds the GPU."""
    gpu = best_gpu(machine) if backend == "auto" else None
    if gpu and has_no_driver(gpu):
        raise EngineError(
            f"The driver of the {gpu.name} does not answer, so no engine could use it. "
            "Make `nvidia-smi` work first, or pass `--backend cpu`."
        )
    backends = backends_for(gpu, has_rocm=_has_rocm()) if backend == "auto" else [backend]
    release = find_release(settings.releases_url, tag)
    downloads = settings.paths.cache / "engine-downloads"
    installer = _Installer(Engines(settings), release, machine, gpu, downloads, on_progress)
    faults: list[str] = []
    with exclusive(downloads, "installation", on_progress):
        for name in backends:
            if faults:
                on_progress(Progress(f"{faults[-1]} Trying {name} instead."))
            try:
                return installer.install(name)
            except _UnsuitableError as error:
                faults.append(str(error))
    otherwise = "" if backends == ["cpu"] else ", or pass `--backend cpu`"
    raise EngineError(
        "\n".join([*faults, f"Nothing was installed. Run `stoker engine build`{otherwise}."])
    )


@dataclass(frozen=True)
class _Installer:
    engines: Engines
    release: Release
    machine: Hardware
    gpu: Gpu | None
    """The one that the engine must find."""
    downloads: Path
    on_progress: OnProgress

    def install(self, backend: str) -> Engine:
        package = choose_package(self.release.assets, self.machine, backend)
        if package is None:
            raise _UnsuitableError(
                f"Release {self.release.tag_name} has no {backend} archive for "
                f"{_describe(self.machine, backend)}."
            )
        name = f"installed-{self.release.tag_name}-{backend}"
        if (known := self.engines.working(name)) and self._finds_gpu(known):
            return known
        archives = self._download(package)
        with self.engines.staging() as staged:
            server = self._unpack(archives, staged)
            name = self.engines.adopt(staged, self._check(server, package), "installed", name)
        return self.engines.get(name, refresh=True)

    def _download(self, package: Package) -> list[Path]:
        digests = [_sha256(asset) for asset in package.archives]
        paths = [self.downloads / "files" / asset.name for asset in package.archives]
        missing = sum(asset.size for asset in package.archives) - sum(map(bytes_kept, paths))
        require_space(self.downloads, missing, "Downloading the engine")
        for asset, digest, path in zip(package.archives, digests, paths, strict=True):
            download(
                asset.browser_download_url,
                path,
                sha256=digest,
                size=asset.size,
                task=asset.name,
                on_progress=self.on_progress,
            )
        return paths

    def _unpack(self, archives: list[Path], staged: Path) -> Path:
        self.on_progress(Progress(f"Unpacking {archives[0].name}"))
        unpack(archives[0], staged / "files")
        server = next((path for path in staged.rglob(SERVER) if path.is_file()), None)
        if server is None:
            raise _UnsuitableError(f"{archives[0].name} holds no {SERVER}.")
        server.chmod(0o755)
        for archive in archives[1:]:
            unpack(archive, libraries := staged / "libraries")
            for library in [path for path in libraries.rglob("*") if not path.is_dir()]:
                library.replace(server.with_name(library.name))
            shutil.rmtree(libraries)
        shutil.rmtree(self.downloads / "files")
        return server

    def _check(self, server: Path, package: Package) -> Engine:
        archive = package.archives[0].name
        try:
            engine = self.engines.examine(server)
        except EngineError as error:
            reason = str(error).replace(f"{server.parent}{os.sep}", "")
            raise _UnsuitableError(f"{archive} does not run here: {reason}") from error
        if self.gpu and not self._finds_gpu(engine):
            raise _UnsuitableError(
                f"{archive} does not find the {self.gpu.name}: check its driver and libraries."
            )
        return engine

    def _finds_gpu(self, engine: Engine) -> bool:
        return self.gpu is None or can_use(engine, self.gpu)


def _sha256(asset: Asset) -> str:
    if match := re.fullmatch(r"sha256:([0-9a-fA-F]{64})", asset.digest or ""):
        return match[1]
    raise EngineError(
        f"The release gives no SHA-256 for {asset.name}, so it cannot be verified. Install a newer "
        "release, or unpack this one yourself and run `stoker engine add`."
    )


def _describe(machine: Hardware, backend: str) -> str:
    cards = {
        f", {gpu.name} (compute capability {dotted(gpu.compute_capability)}, driver for CUDA "
        f"{dotted(gpu.driver_cuda)})"
        for gpu in machine.gpus
        if backend == "cuda" and gpu.compute_capability and gpu.driver_cuda
    }
    return f"{machine.system} {machine.architecture}{''.join(sorted(cards))}"


def _has_rocm() -> bool:
    roots = (os.environ.get("ROCM_PATH"), os.environ.get("HIP_PATH"), "/opt/rocm")
    return any(root and Path(root).is_dir() for root in roots) or bool(
        ctypes.util.find_library("amdhip64")
    )
