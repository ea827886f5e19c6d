"""Time and memory of each parser at a usual size and at ten times it, and the time of a refusal.

python -m benchmarks.parsers
"""

import datetime
import gc
import hashlib
import io
import itertools
import json
import random
import struct
import tarfile
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fuzz.samples import FAMILIES, MESSAGES, TOOLS
from stoker.convert.files import read_tensors
from stoker.convert.tokenizer_files import read_tokenizer_files
from stoker.engine.archives import unpack
from stoker.errors import StokerError
from stoker.gguf.header import read_header
from stoker.launch.preset.file import parse_preset
from stoker.models.manifests import CONFIG, LICENSE, Layer, parse_manifest, registry_form
from stoker.templates.modelfile import parse_modelfile
from stoker.templates.output import OutputParser
from stoker.templates.template import Template
from stoker.units import format_bytes

Work = Callable[[], object]
_Case = tuple[str, int, str, Callable[[Path, int], Work]]

_REPEATS = 3
_serial = itertools.count()


def _gguf(folder: Path, tokens: int) -> Work:
    def string(text: str) -> bytes:
        return struct.pack("<Q", len(text)) + text.encode()

    tensors = tokens // 500
    parts = [b"GGUF", struct.pack("<IQQ", 3, tensors, 2)]
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.merges"):
        parts += string(key), struct.pack("<IIQ", 9, 8, tokens), string("a token") * tokens
    parts += (string(f"blk.{n}.weight") + struct.pack("<IQIQ", 1, 0, 0, 0) for n in range(tensors))
    (path := folder / "m.gguf").write_bytes(b"".join(parts) + bytes(32))
    return lambda: read_header(path)


def _template_source(_: Path, copies: int) -> Work:
    # A comment that differs each time, since compiled templates are remembered.
    return lambda: Template(FAMILIES["qwen"] * copies + f"{{{{/* {next(_serial)} */}}}}")


def _actions(_: Path, count: int) -> Work:
    return lambda: Template("{{.}}" * count)


def _runaway(_: Path, turns: int) -> Work:
    template = Template(f"{{{{ range {turns} }}}}{{{{ $x := json $.Tools }}}}{{{{ end }}}}")
    return lambda: template.render(MESSAGES, tools=TOOLS, today=datetime.date.max)


def _rendering(_: Path, messages: int) -> Work:
    template, chat = Template(FAMILIES["qwen"]), MESSAGES[1:5] * (messages // 4)
    return lambda: template.render(chat, tools=TOOLS, today=datetime.date.max)


def _reply(_: Path, tokens: int) -> Work:
    template = Template(FAMILIES["qwen"])
    pieces = ['<tool_call>{"name": "now", "arguments": {"text": "', *["word"] * tokens, '"}}']

    def work() -> object:
        parser = OutputParser(template, prompt="", tools=TOOLS, thinks=True)
        return sum(len(parser.feed(piece).calls) for piece in pieces)

    return work


def _modelfile(_: Path, messages: int) -> Work:
    text = "FROM a\n" + 'MESSAGE user """A question,\non two lines?"""\n' * messages
    return lambda: parse_modelfile(text)


def _engine_settings(_: Path, lines: int) -> Work:
    text = "FROM a\n" + "FLAGS -v\n" * lines
    return lambda: parse_modelfile(text)


def _preset(_: Path, lines: int) -> Work:
    text = "# The context\nCTX=8192\n" * (lines // 2)
    return lambda: parse_preset(text, "preset")


def _manifest(_: Path, layers: int) -> Work:
    digests = (hashlib.sha256(b"%d" % number).hexdigest() for number in range(layers))
    listed = [Layer(LICENSE if n else CONFIG, digest, 1) for n, digest in enumerate(digests)]
    data = registry_form(listed, "").text.encode()
    return lambda: parse_manifest(data, str.encode)


def _safetensors(folder: Path, tensors: int) -> Work:
    entries = {
        f"model.layers.{n}.weight": {"dtype": "F16", "shape": [1], "data_offsets": [n, n + 2]}
        for n in range(0, 2 * tensors, 2)
    }
    header = json.dumps(entries).encode()
    path = folder / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(2 * tensors))
    return lambda: read_tensors(path)


def _tokenizer(folder: Path, tokens: int) -> Work:
    model = {"vocab": {f"t{n}": n for n in range(tokens)}, "merges": ["a b"] * tokens}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model}))
    return lambda: read_tokenizer_files(folder)


def _archive(folder: Path, files: int, size: int = 100_000) -> Work:
    data = random.Random(0).randbytes(size // 2).hex().encode()
    with tarfile.open(path := folder / "a.tar.gz", "w:gz", compresslevel=1) as tar:
        for number in range(files):
            info = tarfile.TarInfo(f"bin/{number}")
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return lambda: unpack(path, folder / str(next(_serial)))


_CASES: tuple[_Case, ...] = (
    ("GGUF header", 150_000, "tokens", _gguf),
    ("Compiling a template", 1, "of Qwen's length", _template_source),
    ("Rendering it", 100, "messages", _rendering),
    ("A tool call in a reply", 4000, "tokens", _reply),
    ("Modelfile", 100, "messages", _modelfile),
    ("Preset", 50, "lines", _preset),
    ("Manifest", 10, "layers", _manifest),
    ("Safetensors header", 300, "tensors", _safetensors),
    ("`tokenizer.json`", 150_000, "tokens", _tokenizer),
    ("Engine archive", 50, "files of 100 kB", _archive),
)
# Mostly the limits that show only after some of the work is done.
_REFUSED: tuple[_Case, ...] = (
    ("GGUF header", 2_100_000, "tokens", _gguf),
    ("Template", 50_000, "actions", _actions),
    ("Rendering a loop", 10**12, "turns", _runaway),
    ("Modelfile", 49_000, "engine settings", _engine_settings),
    ("Manifest", 30_000, "layers", _manifest),
    ("Engine archive", 21_000, "empty files", partial(_archive, size=0)),
)


def _measure(prepare: Callable[[Path, int], Work], size: int) -> str:
    """Returns the least CPU time of several runs, and the peak allocation in one more."""
    with tempfile.TemporaryDirectory() as folder:
        work, seconds = prepare(Path(folder), size), []
        for _ in range(_REPEATS):
            gc.collect()
            began = time.process_time()
            work()
            seconds.append(time.process_time() - began)
        tracemalloc.start()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return f"{min(seconds) * 1000:,.1f} ms, {format_bytes(peak)}"


def _refusal(prepare: Callable[[Path, int], Work], size: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        work, began = prepare(Path(folder), size), time.process_time()
        try:
            work()
        except StokerError as error:
            return f"{(time.process_time() - began) * 1000:.0f} ms | {error}"
    raise AssertionError("It was accepted")


def main() -> None:
    print("| Input | Usual size | At that size | At ten times |\n|---|---|---|---|")
    for name, size, unit, prepare in _CASES:
        usual, tenfold = _measure(prepare, size), _measure(prepare, 10 * size)
        print(f"| {name} | {size:,} {unit} | {usual} | {tenfold} |")
    print("\n| Input | Size | Refused after | Error |\n|---|---|---|---|")
    for name, size, unit, prepare in _REFUSED:
        print(f"| {name} | {size:,} {unit} | {_refusal(prepare, size)} |")


if __name__ == "__main__":
    main()
