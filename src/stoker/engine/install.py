"""Installs one of llama.cpp's release archives, or a GPU wheel of xllamacpp, from GitHub's API.

Programs are attached to prereleases tagged `b1234`. A stable release (`v1.2.3`) has none: it names
the prerelease of the same commit in the file nightly-tag.txt.

The wheels are for systems that are too old for the archives. Each has a release of its own, tagged
with its version and variant. It is unpacked as an archive is, and never enters the environment.
"""

import ctypes.util
import importlib.metadata
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import msgspec

from stoker.download.http import StatusError, fetch
from stoker.download.transfer import bytes_kept, download
from stoker.engine.archives import unpack
from stoker.engine.info import BACKENDS_FOR_VENDOR, Engine, best_gpu, can_use, has_no_driver
from stoker.engine.programs import SERVER, WHEEL_MODULE
from stoker.engine.registry import Engines
from stoker.engine.tools import exclusive
from stoker.errors import EngineError, InputError, NotFoundError
from stoker.files import decode_text, require_space
from stoker.hardware import Gpu, Hardware, format_version
from stoker.notes import OnProgress, Progress
from stoker.settings import Settings
from stoker.units import MIB

Document = TypeVar("Document")

_POINTER = "nightly-tag.txt"
_TAG = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_MAX_DOCUMENT_BYTES = 8 * MIB

_SYSTEMS = {"linux": "ubuntu", "macos": "macos", "windows": "win"}
# What stands between the system and the architecture in an archive's name.
_VARIANTS = {
    "cpu": r"(?:-cpu)?",
    "metal": r"",
    "vulkan": r"-vulkan",
    "rocm": r"-(?:rocm-[\d.]+|hip-radeon)",
    "cuda": r"-cuda-(?P<major>\d{1,3})\.(?P<minor>\d{1,3})",
}
# What a program needs that was built on Ubuntu 22.04, and on 24.04.
_OLD_GLIBC, _NEW_GLIBC = (2, 34), (2, 38)
_BUILT_ON_OLD_UBUNTU = {("cpu", "x64"), ("vulkan", "x64")}

_REPOSITORY, _WHEEL_REPOSITORY = "ggml-org/llama.cpp", "xorbitsai/xllamacpp"
_WHEEL_GLIBC = (2, 35)
_WHEEL_CUDA = ((13, 2), (12, 8))
_WHEEL_VULKAN = {"linux": "vulkan-ubuntu-22.04", "windows": "vulkan-windows-2022"}
_WHEEL_PLATFORMS = {
    ("linux", "x64"): "_x86_64.whl",
    ("linux", "arm64"): "_aarch64.whl",
    ("windows", "x64"): "win_amd64.whl",
}

_Version = tuple[int, int]
_OLDEST_GPU = {12: (5, 0), 13: (7, 5)}
# The GPUs for which the archives hold machine code, and since which CUDA version. The others
# get PTX, which a driver can only compile if it is at least as new as the archive's toolkit.
_MACHINE_CODE = {
    (8, 6): (11, 1),
    (8, 9): (11, 8),
    (10, 3): (12, 9),
    (12, 0): (12, 8),
    (12, 1): (12, 9),
}
_IN_WHEELS = {gpu: since for gpu, since in _MACHINE_CODE.items() if gpu != (10, 3)}


class Asset(msgspec.Struct, frozen=True):
    name: str
    browser_download_url: str
    size: int
    digest: str | None = None


class Release(msgspec.Struct, frozen=True):
    tag_name: str
    assets: tuple[Asset, ...]

    @property
    def has_programs(self) -> bool:
        return any("-bin-" in asset.name for asset in self.assets)


@dataclass(frozen=True)
class Package:
    archives: tuple[Asset, ...]
    """The programs, then any libraries that belong beside them."""
    program: str = SERVER


class UnsuitableError(EngineError):
    """What is published does not serve this machine, so asking again would not help."""


def install_engine(
    settings: Settings,
    machine: Hardware,
    on_progress: OnProgress,
    *,
    tag: str | None = None,
    backend: str = "auto",
) -> Engine:
    """Installs the first that works of each back end's archive and wheel.

    With the back end on auto, it keeps only an engine that finds the GPU.
    """
    gpu = best_gpu(machine) if backend == "auto" else None
    if gpu and has_no_driver(gpu):
        raise EngineError(
            f"The driver of the {gpu.name} does not answer, so no engine could use it. "
            "Make `nvidia-smi` work first, or pass `--backend cpu`."
        )
    backends = backends_for(gpu, has_rocm=_has_rocm()) if backend == "auto" else [backend]
    api = settings.releases_url.rstrip("/")
    release = _find_release(api, tag)
    downloads = settings.paths.cache / "engine-downloads"
    installer = _Installer(Engines(settings), gpu, downloads, on_progress)
    wheels_api = api.replace(_REPOSITORY, _WHEEL_REPOSITORY)
    faults: list[str] = []
    with exclusive(downloads, "installation", on_progress):
        for name in backends:
            if faults:
                on_progress(Progress(f"{faults[-1]} Trying {name} instead."))
            try:
                if not tag:  # Earlier releases were built on other systems.
                    _require_glibc(machine, name)
                archive = _find_archive(release, machine, name)
                return installer.install(archive, f"installed-{release.tag_name}-{name}")
            except UnsuitableError as error:
                faults.append(str(error))
            if not tag and (wheel := _find_wheel(wheels_api, release, machine, name)):
                on_progress(Progress(f"{faults[-1]} Trying xllamacpp's {name} wheel instead."))
                try:
                    return installer.install(wheel, f"xllamacpp-{_wheel_version()}-{name}")
                except UnsuitableError as error:
                    faults.append(str(error))
    otherwise = "" if backends == ["cpu"] else ", or `stoker engine install --backend cpu`"
    raise UnsuitableError(
        "\n".join([*faults, f"Nothing was installed. Run `stoker engine build`{otherwise}."])
    )


def _find_release(api: str, tag: str | None) -> Release:
    """Returns the release with that tag, or else the latest stable one."""
    if tag:
        return _with_programs(api, _tagged(api, tag))
    latest = _get(f"{api}/latest", Release)
    if latest and (release := _with_programs(api, latest)).has_programs:
        return release
    for release in _get(f"{api}?per_page=10", list[Release]) or []:
        if release.has_programs:
            return release
    raise EngineError(
        f"{api} lists no release with programs. Check STOKER_RELEASES_URL, or run "
        "`stoker engine build`."
    )


def backends_for(gpu: Gpu | None, *, has_rocm: bool) -> list[str]:
    """Returns the back ends to try, best first.

    The ROCm and SYCL archives are large, and useless without their vendors' libraries.
    """
    names = [name.lower() for name in BACKENDS_FOR_VENDOR[gpu.vendor]] if gpu else ["cpu"]
    return [name for name in names if name != "sycl" and (name != "rocm" or has_rocm)]


def choose_package(assets: Sequence[Asset], machine: Hardware, backend: str) -> Package | None:
    """Returns the archives of a back end that suit the machine, if the release has any."""
    if backend == "metal" and (machine.system, machine.architecture) != ("macos", "arm64"):
        return None
    pattern = re.compile(
        rf"llama-[\w.-]+?(?P<platform>-bin-{_SYSTEMS[machine.system]}{_VARIANTS[backend]}"
        rf"-{re.escape(machine.architecture)}\.(?:tar\.gz|zip))"
    )
    matches = [(match, asset) for asset in assets if (match := pattern.fullmatch(asset.name))]
    if backend != "cuda":
        return Package((matches[-1][1],)) if matches else None
    gpus = [gpu for gpu in machine.gpus if gpu.driver_cuda]
    packages = {}
    for match, asset in matches:
        version = int(match["major"]), int(match["minor"])
        runtime = re.compile(rf"cudart-llama[\w.-]*{re.escape(match['platform'])}")
        if all(_cuda_runs_on(version, gpu, _MACHINE_CODE) for gpu in gpus):
            libraries = [other for other in assets if runtime.fullmatch(other.name)]
            packages[version] = Package((asset, *libraries[:1]))
    # With no driver to ask, the oldest runs on the most machines.
    return packages[(max if gpus else min)(packages)] if packages else None


@dataclass(frozen=True)
class _Installer:
    engines: Engines
    gpu: Gpu | None
    """The GPU that the engine must find."""
    downloads: Path
    on_progress: OnProgress

    def install(self, package: Package, name: str) -> Engine:
        if (known := self.engines.working(name)) and self._finds_gpu(known):
            return known
        archives = self._download(package)
        with self.engines.staging() as staged:
            server = self._unpack(archives, package.program, staged)
            return self.engines.adopt(staged, self._check(server, package), "installed", name)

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

    def _unpack(self, archives: list[Path], program: str, staged: Path) -> Path:
        self.on_progress(Progress(f"Unpacking {archives[0].name}"))
        unpack(archives[0], staged / "files")
        server = next((path for path in staged.rglob(program) if path.is_file()), None)
        if server is None:
            raise UnsuitableError(f"{archives[0].name} holds no {program}.")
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
            raise UnsuitableError(f"{archive} does not run here: {reason}") from error
        if self.gpu and not self._finds_gpu(engine):
            raise UnsuitableError(
                f"{archive} does not find the {self.gpu.name}: check its driver and libraries."
            )
        return engine

    def _finds_gpu(self, engine: Engine) -> bool:
        return self.gpu is None or can_use(engine, self.gpu)


def _require_glibc(machine: Hardware, backend: str) -> None:
    needed = _OLD_GLIBC if (backend, machine.architecture) in _BUILT_ON_OLD_UBUNTU else _NEW_GLIBC
    if machine.glibc and machine.glibc < needed:
        raise UnsuitableError(
            f"llama.cpp's {backend} archive needs glibc {format_version(needed)}, and this system "
            f"has {format_version(machine.glibc)}."
        )


def _find_archive(release: Release, machine: Hardware, backend: str) -> Package:
    if package := choose_package(release.assets, machine, backend):
        return package
    gpus = {
        f", {gpu.name} (compute capability {format_version(gpu.compute_capability)}, "
        f"driver for CUDA {format_version(gpu.driver_cuda)})"
        for gpu in machine.gpus
        if backend == "cuda" and gpu.compute_capability and gpu.driver_cuda
    }
    raise UnsuitableError(
        f"Release {release.tag_name} has no {backend} archive for "
        f"{machine.system} {machine.architecture}{''.join(sorted(gpus))}."
    )


def _wheel_version() -> str:
    """Returns the embedded engine's version, the only one whose argument parser stoker calls."""
    return importlib.metadata.version("xllamacpp")


def _find_wheel(api: str, release: Release, machine: Hardware, backend: str) -> Package | None:
    """On Linux a CUDA wheel lacks NVIDIA's libraries, so those of llama.cpp's `release` go too."""
    gpus = [gpu for gpu in machine.gpus if gpu.driver_cuda]
    usable = [v for v in _WHEEL_CUDA if all(_cuda_runs_on(v, gpu, _IN_WHEELS) for gpu in gpus)]
    variant = _WHEEL_VULKAN.get(machine.system) if backend == "vulkan" else None
    libraries = []
    if backend == "cuda" and usable:
        major, minor = (max if gpus else min)(usable)
        variant = f"cu{major}{minor}"
        system = _SYSTEMS[machine.system]
        runtime = f"cudart-llama*-{system}-cuda-{major}.*-{machine.architecture}.tar.gz"
        libraries = [asset for asset in release.assets if fnmatchcase(asset.name, runtime)]
    suffix = _WHEEL_PLATFORMS.get((machine.system, machine.architecture))
    if not (suffix and variant) or (machine.glibc and machine.glibc < _WHEEL_GLIBC):
        return None
    published = _get(f"{api}/tags/v{_wheel_version()}-{variant}", Release)
    wheels = [a for a in published.assets if a.name.endswith(suffix)] if published else []
    return Package((wheels[0], *libraries[-1:]), WHEEL_MODULE) if wheels else None


def _with_programs(api: str, release: Release) -> Release:
    pointer = next((asset for asset in release.assets if asset.name == _POINTER), None)
    if release.has_programs or pointer is None:
        return release
    text = decode_text(fetch(pointer.browser_download_url, limit=1024), _POINTER)
    return _tagged(api, text.strip())


def _tagged(api: str, tag: str) -> Release:
    if not _TAG.fullmatch(tag):
        raise InputError(f"{tag!r} is not a release's tag. Give one such as b9222 or v1.0.0.")
    tag = f"b{tag}" if tag.isdecimal() else tag.lower()
    if release := _get(f"{api}/tags/{tag}", Release):
        return release
    raise NotFoundError(f"llama.cpp has no release {tag}. Check the tag, or leave it out.")


def _get(url: str, kind: type[Document]) -> Document | None:
    try:
        body = fetch(url, limit=_MAX_DOCUMENT_BYTES, headers={"Accept": "application/json"})
        return msgspec.json.decode(body, type=kind)
    except StatusError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        if error.headers.get("X-RateLimit-Remaining") == "0":
            raise EngineError(
                "GitHub has limited the requests from this address. Try again within the hour, "
                "or run `stoker engine build`."
            ) from error
        raise
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise EngineError(
            f"{url} did not answer as GitHub's releases API does ({error}). "
            "Check STOKER_RELEASES_URL and any proxy."
        ) from error


def _cuda_runs_on(version: _Version, gpu: Gpu, machine_code: Mapping[_Version, _Version]) -> bool:
    driver, capability = gpu.driver_cuda or (0, 0), gpu.compute_capability or (0, 0)
    if capability < _OLDEST_GPU.get(version[0], max(_OLDEST_GPU.values())):
        return False
    has_machine_code = capability in machine_code and version >= machine_code[capability]
    return version[0] <= driver[0] if has_machine_code else version <= driver


def _sha256(asset: Asset) -> str:
    if match := re.fullmatch(r"sha256:([0-9a-fA-F]{64})", asset.digest or ""):
        return match[1]
    raise EngineError(
        f"The release gives no SHA-256 for {asset.name}, so it cannot be verified. Install a newer "
        "release, or unpack this one yourself and run `stoker engine add`."
    )


def _has_rocm() -> bool:
    roots = (os.environ.get("ROCM_PATH"), os.environ.get("HIP_PATH"), "/opt/rocm")
    return any(root and Path(root).is_dir() for root in roots) or bool(
        ctypes.util.find_library("amdhip64")
    )
