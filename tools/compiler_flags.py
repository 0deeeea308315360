"""How the kernels are compiled: shared by setup.py and the checks that build them without torch."""

from __future__ import annotations

import os
import platform

# Equal bits everywhere rest on -ffp-contract=off: only an explicit fma may fuse.
EXACT = ["-ffp-contract=off", "-fno-math-errno", "-fno-fast-math"]
WARNINGS = ["-Wall", "-Wextra", "-Wdouble-promotion", "-Wfloat-conversion"]
if os.environ.get("TORCHRAND_WERROR") == "1":
    WARNINGS.append("-Werror")
COMMON = ["-std=c++20", "-O3", "-g0", "-fvisibility=hidden", *EXACT]

_INSTRUCTIONS = {
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", "-mf16c"],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "portable": [],
}


def targets(machine: str = platform.machine()) -> list[str]:
    """The CPU targets of an architecture, as csrc/cpu/targets.cpp expects them."""
    return ["avx512", "avx2", "portable"] if machine == "x86_64" else ["portable"]


def target_flags(target: str) -> list[str]:
    """What makes a source file, such as csrc/cpu/target.cpp, compile for one target."""
    return [*_INSTRUCTIONS[target], "-include", f"cpu/{target}.h"]
