"""Finds a CUDA toolkit that suits the installed torch, for setup.py."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"


class Unusable(Exception):
    """Says why there will be no CUDA kernels."""


def _nvcc(path: str, *arguments: str) -> str:
    try:
        result = subprocess.run([path, *arguments], capture_output=True, text=True)
    except OSError as error:
        raise Unusable(f"{path} does not run ({error.strerror})") from None
    return result.stdout + result.stderr


def find_home() -> Path:
    """The toolkit's folder. torch would guess it from where nvcc lies, which may be a wrapper."""
    if torch.version.cuda is None:
        raise Unusable(f"it was built with torch {torch.__version__}, which has no CUDA")
    given = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{given}/bin/nvcc" if given else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    release = re.search(r"release (\d+)\.\d+", _nvcc(nvcc, "--version"))
    if release is None or release[1] != torch.version.cuda.split(".")[0]:
        found = release[0] if release else "of an unknown release"
        raise Unusable(f"{nvcc} is {found}, but torch is built for CUDA {torch.version.cuda}")
    here = re.search(r"#\$ _HERE_=(.*)", _nvcc(nvcc, "--dryrun", "-c", "nothing.cu"))
    home = Path(here[1]).resolve().parent if here else None
    return home if home and (home / "include").is_dir() else Path(nvcc).parents[1]


def architectures() -> str:
    """TORCH_CUDA_ARCH_LIST, else those of the visible GPUs, else a default."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    visible = sorted({torch.cuda.get_device_capability(i) for i in range(count)})
    listed = ";".join(f"{major}.{minor}" for major, minor in visible)
    return os.environ.get("TORCH_CUDA_ARCH_LIST") or (
        f"{listed}+PTX" if listed else DEFAULT_ARCHITECTURES
    )
