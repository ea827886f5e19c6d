"""Two models under names that stoker and llama-server's router find, without importing either."""

import asyncio
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from stoker.bench.benchmark import Benchmark
from stoker.bench.servers import STOKER_COMMAND, Launch
from stoker.bench.workloads import SWAP, TURNS, UNLOAD
from stoker.client.http import Client
from stoker.errors import EngineError, InputError
from stoker.files import require_space
from stoker.gguf.header import encoded_metadata, read_header
from stoker.gguf.model import shard_name
from stoker.models.blobs import clone
from stoker.models.model import Model

NEED_A_ROUTER = (UNLOAD, SWAP, TURNS)
_POLL_SECONDS = 0.02
_UNLOAD_SECONDS = 60
_NAMES = ("first", "second")
_OWNER = "stoker-bench"
# Text for people, of which llama.cpp ignores at least the letter case.
_LABELS = ("general.name", "general.basename", "general.size_label", "general.license")
_PREAMBLE_BYTES = 24


class _Status(msgspec.Struct):
    value: str


class _Listed(msgspec.Struct):
    id: str
    status: _Status


class _Listing(msgspec.Struct):
    data: list[_Listed]


def has_router(peer: Launch) -> bool:
    return peer.is_stoker or (peer.engine.kind != "embedded" and "--models-max" in peer.engine.help)


class ModelPair:
    """Links in the layouts of `--models-dir` and of Hugging Face's cache.

    stoker identifies a linked file by its target, so a tuned profile still applies.
    """

    def __init__(self, bench: Benchmark, scratch: Path) -> None:
        self._flags = ("--models-max", "1", *bench.flags)
        self._folder, self._hub = scratch / "models", scratch / "hub"
        second = bench.second_model or bench.model
        if not bench.second_model and {SWAP, TURNS} & set(bench.workloads):
            second = twin_of(bench.model, scratch)
        self.models = (bench.model, second)
        if set(NEED_A_ROUTER) & set(bench.workloads):
            for name, model in zip(_NAMES, self.models, strict=True):
                _link(model, self._folder / name)
                _link(model, self._hub / f"models--{_OWNER}--{name}/snapshots/main")

    def router(self, peer: Launch) -> tuple[Launch, Sequence[str]]:
        """The peer as a server that holds either model, but one at a time; and their names."""
        if not peer.is_stoker:
            command = (*peer.engine.command, "--models-dir", str(self._folder), *self._flags)
            return replace(peer, command=command), _NAMES
        names = [
            model.name if model.origin in ("store", "ollama") else f"hf.co/{_OWNER}/{name}"
            for name, model in zip(_NAMES, self.models, strict=True)
        ]
        variables = {**peer.variables, "HF_HUB_CACHE": str(self._hub)}
        command = (*STOKER_COMMAND, "serve", *self._flags)
        return replace(peer, command=command, variables=variables), names


async def unload(peer: Launch, client: Client, model: str) -> None:
    """Returns when the model's process has ended. llama-server's router answers sooner."""
    if peer.is_stoker:
        await client.unload(model)
        return
    await client.fetch(dict, "/models/unload", {"model": model})
    for _ in range(round(_UNLOAD_SECONDS / _POLL_SECONDS)):
        if _Listed(model, _Status("unloaded")) in (await client.fetch(_Listing, "/models")).data:
            return
        await asyncio.sleep(_POLL_SECONDS)
    raise EngineError(f"{peer.label} did not unload its model. Run the benchmark again.")


def _link(model: Model, folder: Path) -> None:
    folder.mkdir(parents=True)
    total = len(model.weights)
    for number, shard in enumerate(model.weights, 1):
        name = shard_name("model", number, total) if total > 1 else "model.gguf"
        (folder / name).symlink_to(shard.resolve())
    if model.projector:
        (folder / "mmproj.gguf").symlink_to(model.projector.resolve())


def twin_of(model: Model, folder: Path) -> Model:
    """A copy with one letter of its metadata in the other case: as fast, but another model."""
    original, copy = model.weights[0], folder / "twin.gguf"
    position = _harmless_letter(original)
    if not clone(original, copy):
        require_space(folder, original.stat().st_size, "A second copy of the model")
        shutil.copyfile(original, copy)
    with copy.open("r+b") as file:
        file.seek(position)
        letter = file.read(1)
        file.seek(position)
        file.write(letter.swapcase())
        file.flush()
        # Or else the disk would be busy with it during the first samples.
        os.fsync(file.fileno())
    return replace(model, weights=(copy, *model.weights[1:]), origin="file")


def _harmless_letter(path: Path) -> int:
    header, position = read_header(path), _PREAMBLE_BYTES
    for key, entry in encoded_metadata(path).items():
        position += len(entry)
        text = header.text(key).encode() if key in _LABELS else b""
        if (letter := re.search(rb"[A-Za-z]", text)) and entry.endswith(text):
            return position - len(text) + letter.start()
    raise InputError(
        f"{path} has no name to change for a copy. Give another model with --second-model."
    )
