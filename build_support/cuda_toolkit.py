"""Finds a CUDA toolkit. Its version need not be that of any torch."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import build_settings

# NVIDIA's packages of CUDA 12 have no nvcc. The extras hold its parts to one version, which pip
# makes the one that the build's torch asks for.
ON_PYPI = "cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]==13.*"


class Unusable(Exception):
    """Says why there will be no CUDA kernels."""


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    release: str  # such as "12.9"
    capabilities: list[tuple[int, int]]  # those that it compiles for, in order

    @property
    def link_flags(self) -> list[str]:
        """PyPI's toolkit has its libraries in lib, and an nvcc that looks in lib64."""
        home = self.nvcc.parents[1]
        return [f"-L{home / 'lib'}"] if home.parent.name == "nvidia" else []


def _ask(nvcc: Path, option: str) -> str:
    try:
        return subprocess.run([nvcc, option], capture_output=True, text=True).stdout
    except OSError as error:
        raise Unusable(f"{nvcc} does not run ({error.strerror})") from None


def _nvcc() -> Path:
    if build_settings.cuda() == "pypi":
        try:
            package = importlib.metadata.distribution("nvidia-cuda-nvcc")
        except importlib.metadata.PackageNotFoundError:
            raise Unusable(f"without build isolation, `pip install '{ON_PYPI}'` first") from None
        return Path(str(package.locate_file("nvidia/cu13/bin/nvcc")))
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(home, "bin/nvcc").absolute()
    if found := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"):
        return Path(found).absolute()
    raise Unusable("the build found no nvcc at CUDA_HOME, on PATH or in /usr/local/cuda")


def find() -> Toolkit:
    nvcc = _nvcc()
    release = re.search(r"release ((\d+)\.\d+)", _ask(nvcc, "--version"))
    if release is None or int(release[2]) < 12:
        found = release[0] if release else "of an unknown release"
        raise Unusable(f"{nvcc} is {found}, and they need CUDA 12 or later")
    codes = re.findall(r"sm_(\d+)", _ask(nvcc, "--list-gpu-code"))
    return Toolkit(nvcc, release[1], sorted({divmod(int(code), 10) for code in codes}))
