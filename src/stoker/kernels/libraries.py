"""The kernels are compiled into one shared library for each instruction set."""

from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class InstructionSet:
    name: str
    compiler_flags: tuple[str, ...]
    cpu_flags: frozenset[str]
    """The CPU needs all of these, which are spelled as in `Cpu.simd`."""

    @property
    def library(self) -> Path:
        return library_of(self.name)


# The best comes first.
INSTRUCTION_SETS = (
    # Every CPU with AVX-512 VNNI also has the rest of x86-64-v4.
    InstructionSet("avx512", ("-march=x86-64-v4", "-mavx512vnni"), frozenset({"AVX512_VNNI"})),
    InstructionSet("avx2", ("-march=x86-64-v3",), frozenset({"AVX2", "FMA", "F16C"})),
)


def library_of(name: str) -> Path:
    return FOLDER / f"{name}.so"


def best_for(simd: Set[str]) -> InstructionSet | None:
    return next((each for each in INSTRUCTION_SETS if each.cpu_flags <= simd), None)
