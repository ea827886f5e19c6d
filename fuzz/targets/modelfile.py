"""A Modelfile means the same however it is saved, and after `show --modelfile`."""

from dataclasses import replace
from pathlib import Path

from fuzz.mutators import text_mutator
from fuzz.target import Target, accepted
from stoker.files import decode_text
from stoker.models.model import OPTIONS, Model
from stoker.templates.go import limits
from stoker.templates.modelfile import ESCAPED, KEYWORDS, parse_modelfile, render_modelfile

_MODEL = Model("m", (Path("/m.gguf"),), None, "store", "", 0, 0)
_SEEDS = [
    b'FROM base\nSYSTEM """Be\n"brief"."""\nPARAMETER stop "<|end|> "\nPARAMETER top_p .5\n',
    b"from ./m.gguf\r\n# A comment\r\nADAPTER a\r\nDRAFT d\r\nPARAMETER num_ctx 1e+06\r\n",
    b'FROM a\nTEMPLATE "{{ .System }}\n{{ .Prompt }}"\nMESSAGE user Hi\nLICENSE a\nREQUIRES v0.1\n',
    b"FROM a\n# stoker: escaped\nSYSTEM a\\u{200d}\\u{22}\nPARAMETER use_mmap f\nPARSER p\n",
    b"FROM a\nFLAGS --mlock 'a b'\n# stoker: PRESET CTX=512\nPARAMETER mirostat 1\nRENDERER r\n",
]
_WORDS = [*(f"{word} " for word in (*KEYWORDS, *OPTIONS)), f"{ESCAPED}\n", "# stoker: ", "\\u{"]
_WORDS += ['"', '"""', "\n", "\t", "\xa0", "\x85", "\u2028", "\ufeff", "\u200d", "{{", "}}", "e-9"]

limits.STEPS = 20_000  # Sooner than the clock, whose verdict would vary.


def _check(data: bytes) -> None:
    text = decode_text(data, "Modelfile")
    read = parse_modelfile(text)
    from_windows = text.replace("\n", "\r\n").encode("utf-16")
    assert accepted(lambda: parse_modelfile(decode_text(from_windows, "Modelfile"))) == read
    shown = render_modelfile(replace(_MODEL, instructions=read.instructions))
    assert accepted(lambda: parse_modelfile(shown)).instructions == read.instructions


TARGET = Target(_check, _SEEDS, _WORDS, text_mutator(_SEEDS, _WORDS))
