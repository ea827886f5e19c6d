"""Hands what stoker's converter lacks to llama.cpp's convert_hf_to_gguf.py, with the extra.

For some architectures that script passes `trust_remote_code=True`, unpickles files or downloads
more. It therefore runs offline, on a folder that holds only safetensors and data, whose JSON names
no code, and in a process where transformers cannot import a file and nothing can be unpickled.
"""

import importlib.util
import json
import math
import os
import re
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.convert import conversion
from stoker.convert.behaviour import declared_pooling, refuse_reranker
from stoker.convert.conversion import CONFIG, Converted, quantize_gguf, wanted_files
from stoker.convert.files import CHOOSE_ANOTHER, INDEX, NotBuiltInError, read_checkpoint, read_json
from stoker.convert.writer import default_for, parse_quantization
from stoker.engine.source import PINNED_COMMIT, pinned_source
from stoker.engine.tools import BuildLog, exclusive
from stoker.errors import EngineError, InputError, StokerError
from stoker.files import read_text, require_space
from stoker.models.in_place import list_files
from stoker.notes import OnProgress, Progress
from stoker.settings import Paths

TOKENIZER_FILES = ("merges.txt", "vocab.json", "spiece.model", "sentencepiece.bpe.model")
"""What the script reads besides the files that stoker's converter does."""
_NEEDED = ("torch", "transformers", "sentencepiece")
_ITS_OWN_TYPES = ("F16", "Q8_0")
_GUARDED = """
import os, runpy, sys, torch, transformers.dynamic_module_utils as dynamic
def refuse(*_, **__):
    raise NotImplementedError("it needs code or a pickle from the repository, which is never run")
assert callable(dynamic.get_class_in_module)
torch.load = dynamic.get_class_in_module = refuse
sys.addaudithook(lambda event, _: event == "pickle.find_class" and refuse())
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_TRACEBACK_LINES = 200
_LACKS_ARCHITECTURE = re.compile(r"^ERROR:.*Model (.+) is not supported", re.MULTILINE)
_EXCEPTION = re.compile(r"^([\w.]*(?:Error|Exception))\b:? ?(.*?)(?: - update .*)?$", re.MULTILINE)


class _RefusedError(InputError):
    """The script says that it cannot convert the model, whatever its weights."""


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, _NEEDED))


def convert_any(
    folder: Path, output: Path, quantization: str | None, paths: Paths, on_progress: OnProgress
) -> Converted:
    """Converts with stoker's converter, or else with llama.cpp's if the extra is installed."""
    try:
        return conversion.convert(folder, output, quantization, on_progress)
    except NotBuiltInError:
        if not is_installed():
            raise
    return _convert(folder, output, quantization, paths, on_progress)


def convert_metadata(folder: Path, paths: Paths, on_progress: OnProgress) -> bytes | None:
    """Converts a checkpoint without its weights, to raise early for one that would be refused.

    Returns the GGUF, or None for a model of which the script must see the weights first.
    """
    metadata = None
    with (
        _script(folder, folder.parent, paths, on_progress, with_weights=False) as script,
        suppress(EngineError),
    ):
        metadata = script.run("Checking the model", "--vocab-only").read_bytes()
    _refuse_losses(folder)
    return metadata


def _refuse_losses(folder: Path) -> None:
    """Raises for a Dense module or a reranker's scores, which the script drops without a word."""
    config = read_json(folder / CONFIG, dict[str, Any])
    if declared_pooling(folder) is None and "CausalLM" in str(config.get("architectures")):
        refuse_reranker(folder, config)


def _convert(
    folder: Path, output: Path, quantization: str | None, paths: Paths, on_progress: OnProgress
) -> Converted:
    _refuse_losses(folder)
    config = read_json(folder / CONFIG, dict[str, Any])
    parameters = sum(math.prod(tensor.shape) for tensor in read_checkpoint(folder).values())
    if quantization:
        chosen = parse_quantization(quantization)
    elif config.get("quantization_config"):
        chosen = "Q8_0"  # A second quantisation to four bits would add its loss to the first.
    else:
        architecture = "bert" if "bert" in str(config.get("model_type")) else ""
        chosen = default_for(architecture, declared_pooling(folder) is not None, parameters)
    first_type = chosen if chosen in _ITS_OWN_TYPES else "BF16"
    require_space(output, 2 * parameters, "Converting")
    weights, projector = output / f"model-{chosen}.gguf", None
    with _script(folder, output, paths, on_progress, with_weights=True) as script:
        written = script.run(f"Converting to {first_type}", "--outtype", first_type.lower())
        if first_type == chosen:
            written.replace(weights)
        else:
            quantize_gguf([written], weights, chosen, on_progress)
        if "vision_config" in config or "audio_config" in config:
            try:
                written = script.run("Converting the projector", "--mmproj", "--outtype", "f16")
                projector = written.replace(output / "mmproj-F16.gguf")
            except _RefusedError:
                on_progress(
                    Progress("llama.cpp lacks this model's encoder, so it reads only text.")
                )
    return Converted(weights, projector, chosen)


@dataclass(frozen=True)
class _Script:
    source: Path
    model: Path
    scratch: Path
    log: BuildLog
    on_progress: OnProgress

    def run(self, task: str, *options: str) -> Path:
        """Returns the GGUF that it wrote, in a folder of its own since it may change the name."""
        task = f"{task} with llama.cpp's converter"
        output = Path(tempfile.mkdtemp(dir=self.scratch))
        script = str(self.source / "convert_hf_to_gguf.py")
        command = [sys.executable, "-P", "-c", _GUARDED, script, str(self.model), *options]
        command += ["--outfile", str(output / "model.gguf")]
        env = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        env |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(self.scratch / "hub")}
        lines: deque[str] = deque(maxlen=_TRACEBACK_LINES)
        self.on_progress(Progress(task))
        try:
            self.log.run(task, command, env, hint="", on_line=lines.append)
        except EngineError:
            raise self._failure(task, "\n".join(lines)) from None
        return next(output.glob("*.gguf"))

    def _failure(self, task: str, output: str) -> StokerError:
        """Reads the script's traceback, and tells a refusal from a fault of the weights."""
        kind, cause = (_EXCEPTION.findall(output) or [("", "it was ended, perhaps for memory")])[-1]
        cause = (cause or kind)[:200].rstrip(".")
        if lacked := _LACKS_ARCHITECTURE.search(output):
            reason = f"llama.cpp {PINNED_COMMIT} lacks the architecture {lacked[1][:80]!r}"
        elif ", in set_vocab\n" in output:
            reason = f"llama.cpp's converter cannot read this model's tokenizer: {cause}"
        elif kind == "NotImplementedError":
            reason = f"llama.cpp's converter cannot convert this model: {cause}"
        else:
            return EngineError(f"{task} failed: {cause}. The whole log is {self.log.path}.")
        return _RefusedError(f"{reason}. {CHOOSE_ANOTHER}")


@contextmanager
def _script(
    folder: Path, parent: Path, paths: Paths, on_progress: OnProgress, *, with_weights: bool
) -> Iterator[_Script]:
    log, sources = BuildLog(paths.logs / "convert.log"), paths.cache / "engine-build"
    with exclusive(sources, "build", on_progress):
        source = pinned_source(sources, log, on_progress)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".converting-") as scratch:
        model = Path(scratch, "model", folder.resolve().name)  # The GGUF is named after it.
        for name in wanted_files(list_files(folder), TOKENIZER_FILES):
            if with_weights or not name.endswith((".safetensors", INDEX)):
                _copy_data(folder / name, model / name)
        yield _Script(source, model, Path(scratch), log, on_progress)


def _copy_data(original: Path, copy: Path) -> None:
    """Links a file, or copies a config without `auto_map`, which names the code to import."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    if original.name.endswith("config.json"):
        read_json(original, dict[str, Any])
        # Python's own parser keeps the Infinity that transformers writes.
        document = json.loads(
            read_text(original),
            object_hook=lambda keys: {k: v for k, v in keys.items() if k != "auto_map"},
        )
        copy.write_text(json.dumps(document))
        return
    for link in (copy.symlink_to, copy.hardlink_to):
        with suppress(OSError):
            link(original.resolve())
            return
    shutil.copyfile(original, copy)
