"""The kernels are compiled into one shared library for each instruction set.

`python -m stoker.kernels.libraries` compiles them again in place.
"""

import subprocess
import sys
import tempfile
from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent
GLIBC = "2.17"
# `cc`, since `c++` would build and link Zig's C++ library. Zig itself turns -O3 into -O2.
ZIG = (
    *(sys.executable, "-m", "ziglang", "cc", "-target", f"x86_64-linux-gnu.{GLIBC}"),
    *("-g0", "-Xclang", "-O3", "-Wl,-z,defs"),
)
_FLAGS = (
    *("-O3", "-std=c++20", "-fPIC", "-shared", "-fvisibility=hidden", "-fno-exceptions"),
    *("-fno-rtti", "-fno-strict-aliasing", "-ffp-contract=fast", "-fomit-frame-pointer"),
)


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


def compile_library(
    instructions: InstructionSet,
    output: Path,
    compiler: Sequence[str] = ZIG,
    extra_flags: Sequence[str] = (),
) -> None:
    """Raises CalledProcessError once the compiler has printed its reasons."""
    flags = [*_FLAGS, *instructions.compiler_flags, *extra_flags]
    if compiler == ZIG:  # It has its own spelling of processors' names.
        flags = [flag.replace("=x86-64-", "=x86_64_") for flag in flags]
    sources = sorted(FOLDER.glob("*.cpp"))
    # A running engine has the old file mapped, so that is replaced and never written to.
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=".compiling-") as scratch:
        fresh = Path(scratch, output.name)
        subprocess.run([*compiler, *flags, *sources, "-o", fresh, "-lm", "-ldl"], check=True)
        fresh.replace(output)


def compile_all(extra_flags: Sequence[str] = ()) -> list[Path]:
    for instructions in INSTRUCTION_SETS:
        compile_library(instructions, instructions.library, extra_flags=extra_flags)
    return [instructions.library for instructions in INSTRUCTION_SETS]


if __name__ == "__main__":
    try:
        compile_all(extra_flags=sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
