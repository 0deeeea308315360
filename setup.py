"""Builds the kernels. The rest of the packaging is in pyproject.toml."""

from __future__ import annotations

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "build_support"))

import build_settings  # noqa: E402

# The first two exit with a message, which should come before anything slow.
build_settings.refuse_unsupported()
build_settings.cuda()
build_settings.target_this_mac()

import compiler_flags as flags  # noqa: E402
import cuda_build  # noqa: E402
from setuptools import Extension, setup  # noqa: E402
from torch.utils import cpp_extension  # noqa: E402

INCLUDE = str(ROOT / "csrc")
TORCH_INCLUDE = cpp_extension.include_paths()[0]  # whose warnings are not ours


class Build(cpp_extension.BuildExtension):
    """Builds the CUDA library or a note of why not, and then the entry and the CPU's kernels."""

    def build_extension(self, extension: Extension) -> None:
        package = Path(self.get_ext_fullpath(extension.name)).parent
        package.mkdir(parents=True, exist_ok=True)
        cuda_build.build(package, Path(self.build_temp, "cuda"))

        common = [*flags.COMMON, *flags.WARNINGS]
        variants = {name: [*common, *flags.target_flags(name)] for name in flags.targets()}
        extension.extra_objects = self.compile_variants("csrc/cpu/target.cpp", variants)
        super().build_extension(extension)

    def compile_variants(self, source: str, variants: dict[str, list[str]]) -> list[str]:
        """Compiles one file with each set of flags, which no other file may get."""

        def compile_one(name: str) -> Any:
            return self.compiler.compile(
                [source],
                output_dir=os.path.join(self.build_temp, name),
                include_dirs=[INCLUDE],
                extra_postargs=list(variants[name]),
            )[0]

        with ThreadPoolExecutor(build_settings.jobs()) as pool:
            return list(pool.map(compile_one, variants))

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        (ROOT / "torchrand/_kernels" / cuda_build.LIBRARY).unlink(missing_ok=True)
        for built in Path(self.build_lib, "torchrand/_kernels").glob("_cuda.*"):
            self.copy_file(str(built), str(ROOT / "torchrand/_kernels" / built.name))


cpu = cpp_extension.CppExtension(
    "torchrand._kernels._entry",
    ["csrc/ops/entry.cpp", "csrc/ops/cpu.cpp", "csrc/cpu/targets.cpp"],
    extra_compile_args=[*flags.COMMON, *flags.WARNINGS, f"-isystem{TORCH_INCLUDE}"],
    include_dirs=[INCLUDE],
    py_limited_api=True,
)

setup(
    ext_modules=[cpu],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
