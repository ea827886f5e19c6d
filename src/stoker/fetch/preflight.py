"""Learns what a pull would bring from a header or a config, and refuses what could not run.

The converter is imported where it is used: it brings numpy, which a server should not carry.
"""

import io
import json
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from stoker.download.http import NetworkError, Response, with_retries
from stoker.engine.info import Engine
from stoker.engine.probe import run_briefly
from stoker.engine.registry import Engines
from stoker.errors import DoesNotFitError, EngineError, InputError, StokerError
from stoker.files import read_text
from stoker.gguf.header import ModelFacts, ModelKind, Scalar, parse_header, without_tensors
from stoker.gguf.model import Shard, describe_shards
from stoker.launch.architectures import MOST_LAYERS
from stoker.launch.config import ModelConfig
from stoker.launch.plan import LaunchPlan
from stoker.launch.sketch import Sketch, plan_absent
from stoker.launch.survey import survey
from stoker.models.compatibility import ollama_form
from stoker.notes import Note
from stoker.settings import Settings
from stoker.units import MIB, format_bytes

Subject = TypeVar("Subject")

SMALLEST_CHECKED = 32 * MIB
"""A smaller download is not checked first: that would take about as long as the download."""
_ESTIMATED = Note("estimated", "The figures are estimated from config.json.")
_TRIAL_SECONDS = 30
_UNKNOWN = re.compile(
    r"(?:unknown|invalid) (?:model |ggml )?(architecture|pre-tokenizer|tokenizer|type)(?: type)?:? "
    r"('.{1,80}'|\d+)"
)
_MAY_LACK = "llama.cpp may lack this architecture. A pull finds that out before the weights."
# With the embeddings and odd-sized rows, which are stored wider than the type's name says.
_BITS_PER_WEIGHT = {"F16": 16.0, "Q8_0": 8.5, "Q4_K_M": 5.0, "Q4_K_S": 4.7, "Q4_0": 4.7}
# Each GGUF key, with the names that configs give it.
_KEYS = {
    "block_count": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "context_length": ("max_position_embeddings", "n_positions", "seq_length"),
    "embedding_length": ("hidden_size", "n_embd", "d_model", "dim"),
    "feed_forward_length": ("intermediate_size", "n_inner", "hidden_dim"),
    "attention.head_count": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("head_dim",),
    "attention.sliding_window": ("sliding_window",),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_feed_forward_length": ("moe_intermediate_size", "intermediate_size"),
    "vocab_size": ("vocab_size",),
}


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
        if _ESTIMATED in self.notes:  # Its architecture has transformers' name, not llama.cpp's.
            kept = (note for note in plan.notes if note.code != "unknown-architecture")
            plan = replace(plan, notes=tuple(kept))
        return replace(plan, notes=(*self.notes, *plan.notes))


class RemoteGguf(io.BytesIO):
    """The start of a remote file, which grows as it is read. `get` requests it with headers."""

    def __init__(self, name: str, size: int, get: Callable[[Mapping[str, str]], Response]) -> None:
        super().__init__()
        self.name, self._size, self._get, self._held = name, size, get, 0

    def shard(self) -> Shard:
        """Fetches as much as the header takes."""
        return Shard(self.name, parse_header(self, self._size, self.name), self._size)

    def read(self, size: int | None = -1, /) -> bytes:
        position = self.tell()
        end = self._size if size is None or size < 0 else min(position + size, self._size)
        if end > self._held:
            # Doubling keeps the requests few, and fetches at most twice what is needed.
            end = min(max(end, 2 * self._held, MIB), self._size)
            data = with_retries(lambda: self._fetch(self._held, end))
            self.seek(self._held)
            self._held += self.write(data)
            self.seek(position)
        return super().read(size)

    def _fetch(self, start: int, end: int) -> bytes:
        body = bytearray()
        with self._get({"Range": f"bytes={start}-{end - 1}"}) as response:
            # A server without ranges sends the whole file, which is dropped at `end`.
            first = start if response.status == HTTPStatus.PARTIAL_CONTENT else 0
            for data in response:
                body += data
                if first + len(body) >= end:
                    return bytes(body[start - first : end - first])
        raise NetworkError(response.url, "its answer is shorter than the file's listed size")


def preview_gguf(
    name: str,
    download_bytes: int,
    weights: Sequence[RemoteGguf],
    projector: RemoteGguf | None,
    settings: Settings,
) -> Preview:
    """Reads the files' headers, and raises if no engine here could load the model."""
    shards = [file.shard() for file in weights]
    facts = describe_shards(shards, len(shards))
    encoder = projector.shard() if projector else None
    engine = None
    if reason := ollama_form(name, [shard.header for shard in shards], encoder and encoder.header):
        if (engine := Engines(settings).ollamas()) is None:
            raise EngineError(f"{reason} Or install Ollama 0.30 or later, then pull again.")
    else:
        # Only the engine can tell whether it knows a tensor type that stoker does not.
        pairs = zip(weights, shards, strict=True)
        odd = (file.getvalue() for file, shard in pairs if _has_unknown_type(shard))
        require_known(name, [without_tensors(weights[0].getvalue()), *islice(odd, 1)], settings)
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
        trials = []
        for number, header in enumerate(headers):
            (path := Path(folder, f"{number}.gguf")).write_bytes(header)
            trials.append(["-m", str(path), "--host", "127.0.0.1", "--port", "0"])
        results = run_briefly(engine, trials, _TRIAL_SECONDS)
    if unknown := _UNKNOWN.search("".join(result.output for result in results)):
        what = "tensor type" if unknown[1] == "type" else unknown[1]
        raise EngineError(
            f"{name} would not load: the engine in use, {engine.name}, does not know its {what} "
            f"{unknown[2]}. A later llama.cpp may: get one with `stoker engine install`, then pull "
            "again."
        )


def _has_unknown_type(shard: Shard) -> bool:
    return any(tensor.size is None for tensor in shard.header.tensors)


def read_config(path: Path) -> dict[str, Any]:
    try:
        # Python's own parser, since transformers writes Infinity and NaN into some configs.
        config = json.loads(read_text(path))
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a JSON object. Check the repository.")
    return config


def is_built_in(inspect: Callable[[Subject], None], subject: Subject) -> bool:
    """Returns whether stoker's converter takes the model. Raises if no other could be tried."""
    from stoker.convert.files import NotBuiltInError
    from stoker.convert.llama_cpp import is_installed

    try:
        inspect(subject)
    except NotBuiltInError:
        if is_installed():
            return False
        raise
    return True


def preview_checkpoint(
    name: str, download_bytes: int, config: Mapping[str, Any], sketch: Sketch
) -> Preview:
    """Notes what stands in a conversion's way, and raises for what the extra could not clear."""
    from stoker.convert import inspect_config
    from stoker.convert.files import NotBuiltInError
    from stoker.convert.llama_cpp import is_installed

    notes = [_ESTIMATED]
    try:
        inspect_config(config)
    except NotBuiltInError as error:
        if not is_installed():
            notes.append(Note("needs-convert-extra", str(error), "warning"))
        elif not error.llama_cpp_runs_it:
            notes.append(Note("may-not-convert", _MAY_LACK, "warning"))
    facts = sketch.facts()
    if not facts.hparams.keys() >= {"block_count", "embedding_length"}:
        raise StokerError(
            f"{name} is a download of {format_bytes(download_bytes)}. Its config.json does not "
            "give the layers of a language model, so it cannot be planned before a pull."
        )
    return Preview(name, download_bytes, facts, notes=tuple(notes))


def sketch_checkpoint(
    config: Mapping[str, Any], parameters: int, quantization: str | None, has_pooling: bool
) -> Sketch:
    """Sketches any architecture. A key that is missing or is no count is left out."""
    from stoker.convert.writer import default_for

    if isinstance(inner := config.get("text_config"), dict):
        config = {**config, **inner, "architectures": config.get("architectures")}
    counts = {
        key: config[name]
        for key, names in _KEYS.items()
        for name in reversed(names)
        if isinstance(config.get(name), int) and 0 < config[name] < 2**31
    }
    model_type = str(config.get("model_type") or "unknown")
    architecture = "bert" if "bert" in model_type else model_type.removesuffix("_text")
    kind = "embedding" if has_pooling else _kind(str(config.get("architectures")))
    quantization = quantization or default_for(architecture, kind != "generation", parameters)
    bits = _BITS_PER_WEIGHT[quantization]
    return Sketch(
        architecture,
        kind,
        {**counts, **_by_layer(config.get("layer_types"), counts)},
        counts.get("vocab_size", 0),
        config.get("tie_word_embeddings") is not False,
        quantization,
        int(parameters * bits / 8),
        bits,
    )


def _kind(classes: str) -> ModelKind:
    if "SequenceClassification" in classes:
        return "rerank"
    generates = any(task in classes for task in ("CausalLM", "Generation", "LMHead"))
    return "generation" if generates else "embedding"


def _by_layer(types: object, counts: Mapping[str, int]) -> dict[str, tuple[Scalar, ...]]:
    """Gives the layers with a window, and those without attention, their smaller caches."""
    if not isinstance(types, list):
        return {}
    heads = counts.get("attention.head_count_kv") or counts.get("attention.head_count", 0)
    kinds = [str(kind) for kind in types[:MOST_LAYERS]]
    return {
        "attention.head_count_kv": tuple(
            heads if "attention" in kind and "linear" not in kind else 0 for kind in kinds
        ),
        "attention.sliding_window_pattern": tuple("sliding" in kind for kind in kinds),
    }
