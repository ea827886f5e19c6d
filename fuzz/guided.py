"""Hands one target to atheris, which keeps the inputs that reach new code."""

import contextlib
import io
import random
import sys
from collections.abc import Sequence
from pathlib import Path

import atheris

import stoker
from fuzz import TARGETS
from fuzz.target import Target, load, scratch


def run(name: str, flags: Sequence[str]) -> None:
    target = _instrumented(name)

    def mutate(data: bytes, longest: int, seed: int) -> bytes:
        dice = random.Random(seed)
        return target.changed(data, dice, lambda old: atheris.Mutate(old, longest))[:longest]

    defaults = ["-timeout=20", "-max_len=8192", *_material(target)]
    atheris.Setup([f"fuzz {name}", *defaults, *flags], target.run, custom_mutator=mutate)
    atheris.Fuzz()


def _instrumented(name: str) -> Target:
    """Instrumented code is slow to load and to run, and atheris can only choose whole packages."""
    root, guides = Path(stoker.__file__).parent, TARGETS[name]
    paths = (path.relative_to(root.parent).with_suffix("") for path in root.rglob("*.py"))
    modules = (".".join(path.parts).removesuffix(".__init__") for path in paths)
    hook = atheris.instrument_imports(
        include=[guide.partition(".")[0] for guide in guides],
        exclude=[module for module in modules if not module.startswith(guides)],
    )
    with hook, contextlib.redirect_stderr(io.StringIO()):
        return load(name)


def _material(target: Target) -> list[str]:
    """Returns the flags that give libFuzzer the seeds and the dictionary."""
    seeds = [scratch(f"seed-{number}", seed) for number, seed in enumerate(target.seeds)]
    listing = scratch("seeds", ",".join(map(str, seeds)).encode())
    entries = ("".join(f"\\x{byte:02x}" for byte in word.encode()[:64]) for word in target.words)
    dictionary = scratch("words", "".join(f'"{entry}"\n' for entry in entries if entry).encode())
    return [f"-seed_inputs=@{listing}", f"-dict={dictionary}"]


if __name__ == "__main__":
    run(sys.argv[1], sys.argv[2:])
