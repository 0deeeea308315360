"""What is installed and in use."""

from __future__ import annotations

import platform

import torch

from .._torch import patches
from .._version import __version__
from . import cuda, native

_THROUGH_CPU = "drawn on the CPU and copied"


def info() -> dict[str, object]:
    """The versions, the kernels in use and the changes made to torch, for bug reports.

    Returns:
        A dict, whose entries may change between versions. `"devices"` says how each kind of device
        gets its draws.

    Example:
        >>> tr.info()["cpu_path"] in ("avx512", "avx2", "neon", "portable")
        True
    """
    # A GPU's own problem is known only once CUDA has started, which this must not cause.
    of_gpus = cuda.gpu_problems() if torch.cuda.is_initialized() else {}
    problem = cuda.problem or next(iter(of_gpus.values()), None)
    gpus = _THROUGH_CPU if cuda.IS_ROCM else "refused" if problem else "kernels"
    return {
        "torchrand": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu_path": native.cpu_path,
        "cpu_paths": list(native.cpu_paths),
        "devices": {"cpu": "kernels", "cuda": gpus, "any other": _THROUGH_CPU},
        "cuda": problem or "ready",
        "cuda_architectures": cuda.architectures,
        "cuda_toolkit": cuda.toolkit,
        "threads": torch.get_num_threads(),
        "patches": patches.in_force(),
    }
