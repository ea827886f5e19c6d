"""Learns what a pull would bring from a header or a config, and refuses what could not run."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from stoker.download.http import Response
from stoker.download.prefix import RemotePrefix
from stoker.engine.environment import inherited
from stoker.engine.info import Engine
from stoker.engine.registry import Engines
from stoker.engine.tools import capture
from stoker.errors import DoesNotFitError, EngineError, StokerError
from stoker.gguf.header import ModelFacts, parse_header, without_tensors
from stoker.gguf.model import Shard, describe_shards
from stoker.launch.config import ModelConfig
from stoker.launch.plan import LaunchPlan
from stoker.launch.sketch import plan_absent
from stoker.launch.survey import survey
from stoker.models.compatibility import ollama_form
from stoker.notes import Note
from stoker.settings import Settings
from stoker.units import MIB, format_bytes

SMALLEST_CHECKED = 32 * MIB
"""A smaller download is not checked first: that would take about as long as the download."""
ESTIMATED = Note("estimated", "The figures are estimated from config.json.")
_TRIAL_SECONDS = 30
_UNKNOWN = re.compile(
    r"(?:unknown|invalid) (?:model |ggml )?(architecture|pre-tokenizer|tokenizer|type)(?: type)?:? "
    r"('.{1,80}'|\d+)"
)


@dataclass(frozen=True)
class Preview:
    """What is known of a model before it is downloaded."""

    name: str
    download_bytes: int
    facts: ModelFacts
    projector: ModelFacts | None = None
    engine: Engine | None = None
    """The engine that it needs, if that is not the one in use."""
    notes: tuple[Note, ...] = ()

    def plan(
        self,
        server: ModelConfig,
        engine: Engine,
        settings: Settings,
        *,
        vram: Sequence[int] | None,
        ram: int | None,
    ) -> LaunchPlan:
        """Plans the launch that would follow the pull, here or with `vram` and `ram` bytes."""
        engine = self.engine or engine
        machine = survey(engine, server, settings, {}, vram, ram)
        try:
            plan = plan_absent(self.name, self.facts, self.projector, server, engine, machine)
        except DoesNotFitError as error:
            size = format_bytes(self.download_bytes)
            raise DoesNotFitError(f"The download is {size}, and would not fit. {error}") from error
        if ESTIMATED in self.notes:  # Its architecture has transformers' name, not llama.cpp's.
            kept = (note for note in plan.notes if note.code != "unknown-architecture")
            plan = replace(plan, notes=tuple(kept))
        return replace(plan, notes=(*self.notes, *plan.notes))


class RemoteGguf(NamedTuple):
    name: str
    size: int
    get: Callable[[Mapping[str, str]], Response]


def preview_gguf(
    name: str,
    download_bytes: int,
    weights: Sequence[RemoteGguf],
    projector: RemoteGguf | None,
    settings: Settings,
) -> Preview:
    """Reads the files' headers, and raises if no engine here could load the model."""
    shards, starts = zip(*map(_read, weights), strict=True)
    facts = describe_shards(shards, len(shards))
    encoder = _read(projector)[0] if projector else None
    engine = None
    if reason := ollama_form(name, [shard.header for shard in shards], encoder and encoder.header):
        if (engine := Engines(settings).ollamas()) is None:
            raise EngineError(f"{reason} Or install Ollama 0.30 or later, then pull again.")
    else:
        # Only the engine can tell whether it knows a tensor type that stoker does not.
        odd = (start for s, start in zip(shards, starts, strict=True) if _has_unknown_type(s))
        require_known(name, [without_tensors(starts[0]), *islice(odd, 1)], settings)
    return Preview(name, download_bytes, facts, encoder and describe_shards([encoder], 1), engine)


def require_known(name: str, headers: Sequence[bytes], settings: Settings) -> None:
    """Raises if the engine in use lacks an architecture, tokenizer or tensor type in `headers`.

    Engines do not list what they know, so this one is made to load each header as a model. It names
    what it lacks before it misses the weights, and any other failure says nothing of the model.
    """
    try:
        engine = Engines(settings).current()
    except StokerError:
        return  # A broken engine is no fault of the model, and a launch reports it.
    with tempfile.TemporaryDirectory(prefix="stoker-") as folder:
        commands = []
        for number, header in enumerate(headers):
            (path := Path(folder, f"{number}.gguf")).write_bytes(header)
            commands.append(
                [*engine.command, "-m", str(path), "--host", "127.0.0.1", "--port", "0"]
            )
        results = capture(commands, _TRIAL_SECONDS, {**inherited(os.environ), **engine.env})
    if unknown := _UNKNOWN.search("".join(result.output for result in results)):
        what = "tensor type" if unknown[1] == "type" else unknown[1]
        raise EngineError(
            f"{name} would not load: the engine in use, {engine.name}, does not know its {what} "
            f"{unknown[2]}. A later llama.cpp may: get one with `stoker engine install`, then pull "
            "again."
        )


def _has_unknown_type(shard: Shard) -> bool:
    return any(tensor.size is None for tensor in shard.header.tensors)


def _read(file: RemoteGguf) -> tuple[Shard, bytes]:
    prefix = RemotePrefix(file.get, file.size)
    header = parse_header(prefix, file.size, file.name)
    return Shard(file.name, header, file.size), prefix.getvalue()
