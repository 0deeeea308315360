"""How the kernels are compiled: shared by setup.py and the checks that build them without torch."""

from __future__ import annotations

import functools
import os
import platform
import subprocess

CXX = os.environ.get("CXX", "c++")

# Equal bits everywhere rest on -ffp-contract=off: only an explicit fma may fuse.
EXACT = ["-ffp-contract=off", "-fno-math-errno", "-fno-fast-math"]
WARNINGS = ["-Wall", "-Wextra", "-Wdouble-promotion", "-Wfloat-conversion"]
# Python's own flags include -fwrapv, which keeps loops from being vectorised.
COMMON = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-fno-wrapv",
    "-fvisibility=hidden",
    *EXACT,
]
NVCC = ["-std=c++20", "-O3", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"]
NVCC += ["--expt-relaxed-constexpr"]
NVCC += [f"-Xcompiler={flag}" for flag in ["-fvisibility=hidden", *EXACT]]
if os.environ.get("TORCHRAND_WERROR") == "1":
    WARNINGS.append("-Werror")
    NVCC.append("-Werror=all-warnings")

INSTRUCTIONS = {
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", "-mf16c"],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "neon": [],
    "portable": [],
}


def targets(machine: str = platform.machine()) -> list[str]:
    """The CPU targets of an architecture, as csrc/cpu/targets.cpp expects them."""
    vector = {"x86_64": ["avx512", "avx2"], "aarch64": ["neon"], "arm64": ["neon"]}
    return [*vector.get(machine, []), "portable"]


@functools.cache
def scheduling(compiler: str) -> list[str]:
    """Stops GCC from laying interleaved chains of operations end to end, which costs a quarter."""
    version = subprocess.run([*compiler.split(), "--version"], capture_output=True, text=True)
    return [] if "clang" in version.stdout else ["-fno-tree-ter", "-fno-tree-reassoc"]


def target_flags(target: str, compiler: str = CXX) -> list[str]:
    """What makes a source file, such as csrc/cpu/target.cpp, compile for one target."""
    return [*INSTRUCTIONS[target], *scheduling(compiler), "-include", f"cpu/{target}.h"]
