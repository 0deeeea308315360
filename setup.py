"""Builds the kernels. The rest of the packaging is in pyproject.toml."""

from __future__ import annotations

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "tools"))

import compiler_flags as flags  # noqa: E402

INCLUDE = [str(ROOT / "csrc")]
STABLE_ABI = ["-DTORCH_TARGET_VERSION=0x020A000000000000"]  # torch 2.10


class Build(BuildExtension):
    def build_extension(self, extension: Extension) -> None:
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", os.cpu_count() or 1))) as pool:
            extension.extra_objects = list(pool.map(self.compile_target, flags.targets()))
        super().build_extension(extension)

    def compile_target(self, target: str) -> Any:
        """Compiles the CPU driver with one instruction set's flags, which no other file may get."""
        (built,) = self.compiler.compile(
            ["csrc/cpu/target.cpp"],
            output_dir=os.path.join(self.build_temp, target),
            include_dirs=INCLUDE,
            extra_postargs=[*flags.COMMON, *flags.WARNINGS, *flags.target_flags(target)],
        )
        return built


cpu = CppExtension(
    "torchrand._cpu",
    ["csrc/ops/cpu.cpp", "csrc/cpu/targets.cpp"],
    include_dirs=INCLUDE,
    extra_compile_args=[*flags.COMMON, *flags.WARNINGS, *STABLE_ABI],
    py_limited_api=True,
)

setup(
    ext_modules=[cpu],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
