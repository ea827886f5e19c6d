"""Compiles the kernels. `python -m stoker.kernels.compiling` renews the libraries in place."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from stoker.kernels.libraries import FOLDER, INSTRUCTION_SETS, InstructionSet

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
