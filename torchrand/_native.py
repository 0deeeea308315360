"""Loads the compiled kernels, and calls them through the dispatcher."""

from __future__ import annotations

import os
import platform
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from . import _gpu
from ._version import __version__

library = torch.library.Library("torchrand", "DEF")
ops = torch.ops.torchrand

# The arguments are those of request_of in csrc/ops/tensors.h. False means invalid parameters.
library.define(
    "_draw(str sampler, Tensor(a!) out, Tensor key, Tensor[] tensors, float[] numbers,"
    " int[] whole, int[] start) -> bool"
)
library.define("_find_invalid(str sampler, Tensor[] params, ScalarType dtype) -> int")
library.define("_dtype_code(ScalarType dtype) -> int")
library.define("_race_segment() -> int")
library.define("_cpu_targets() -> str")
library.define("_use_cpu_target(str name) -> ()")
library.impl("_draw", torch.library.fallthrough_kernel, "Autograd")
library.impl("_find_invalid", torch.library.fallthrough_kernel, "Autograd")


CPU_LIBRARY = Path(__file__).with_name("_cpu.abi3.so")


def _load_cpu() -> None:
    path = CPU_LIBRARY
    if not path.exists():
        raise ImportError(
            f"torchrand's kernels are not built. In {path.parents[1]}, run `make build`, or "
            "`pip install .` and import it from another directory."
        )
    torch.ops.load_library(str(path))


def use_cpu_path(name: str) -> None:
    global _cpu_path
    if name not in cpu_paths:
        raise ImportError(
            f"TORCHRAND_CPU={name!r} is not a path that this CPU can run: "
            f"choose from {', '.join(cpu_paths)}"
        )
    ops._use_cpu_target(name)
    _cpu_path = name


_load_cpu()
cpu_paths: list[str] = ops._cpu_targets().split()
_cpu_path = ""
use_cpu_path(os.environ.get("TORCHRAND_CPU") or cpu_paths[0])
_draw = ops._draw.default
RACE_SEGMENT: int = ops._race_segment()  # the classes that share a leader on the CPU


def draw(
    sampler: str,
    out: Tensor,
    key: Tensor,
    tensors: Sequence[Tensor] = (),
    numbers: Sequence[float] = (),
    whole: Sequence[int] | None = None,
    start: Sequence[int] | None = None,
) -> bool:
    """Runs a sampler into `out`. If the parameters are invalid, writes nothing and gives False."""
    if out.is_meta:
        return True
    # A single CPU key goes to a CUDA kernel by value.
    if not (
        key.is_cpu and (out.is_cpu or (key.numel() == 2 and not _gpu.is_capturing(out.device)))
    ):
        key = _gpu.moved(sampler, key, out.device)
    return _draw(sampler, out, key, tensors, numbers, whole or (), start or ())


def exp_(x: Tensor) -> Tensor:
    """exp of a float64 tensor, in place, with the same bits on every device."""
    draw("exp", x, torch.zeros(2, dtype=torch.int64, device=x.device), [x])
    return x


def find_invalid(sampler: str, params: Sequence[Tensor], dtype: torch.dtype) -> int:
    """The first row-major index of the broadcast CPU parameters that the sampler refuses, or -1."""
    return ops._find_invalid.default(sampler, params, dtype)


def info() -> dict[str, object]:
    """Versions and the kernels in use, for bug reports."""
    return {
        "torchrand": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu_path": _cpu_path,
        "cpu_paths": list(cpu_paths),
        "cuda": _gpu.problem or "ready",
        "cuda_architectures": _gpu.architectures,
        "threads": torch.get_num_threads(),
    }
