"""Loads the entry, which holds the CPU's kernels, and chooses their instruction set."""

from __future__ import annotations

import os
import types
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from .._torch import private
from .._torch.lookup import isolated
from .._types import Function

try:
    from . import _entry as entry
except ImportError as error:
    raise ImportError(
        f"torchrand's kernels are not built, or do not load. In {Path(__file__).parents[2]}, run "
        "`make build`, or `pip install .` and import it from another directory."
    ) from error

# For each type of generator, take(generator, positions, gpu, capturing) gives the key of a draw
# that has passed its checks. `gpu` is the result's device, or -1. It gives None, having moved
# nothing, if its key would be on the wrong device or be frozen into a CUDA graph. The entry takes
# the CPU's default keys itself, unless a checkpoint may replay them.
key_takers: dict[type, Function] = {}
# The same for a source that gives a key for each row. Its caller passes as `key` a contiguous batch
# of that shape, whose values are not used.
batch_takers: dict[type, Function] = {}


def _empty(
    size_or_like: Sequence[int] | Tensor,
    dtype: torch.dtype,
    device: torch.device | str | int | None,
) -> Tensor:
    allocate: Function = torch.empty_like if isinstance(size_or_like, Tensor) else torch.empty
    return allocate(size_or_like, dtype=dtype, device=device)


# The usual `device` arguments for a GPU, each with its index. Any other is left to `_empty`.
_GPU_INDICES = {
    device: torch.device(name).index
    for name in ["cuda", *(f"cuda:{index}" for index in range(16))]
    for device in (name, torch.device(name))
}

# What csrc/ops/torch.h asks of torch.
TORCH = types.SimpleNamespace(
    dlpack_exchange_api=Tensor.__dlpack_c_exchange_api__,
    tensor=Tensor,
    parameter=torch.nn.Parameter,
    cpu=torch.device("cpu"),
    watchers=private.WATCHERS,
    profiler=private.PROFILER,
    is_profiling=private.IS_PROFILING,
    forward_mode=private.FORWARD_MODE,
    forward_level=private.FORWARD_LEVEL,
    is_grad_enabled=torch.is_grad_enabled,
    is_forward_grad_enabled=private.is_forward_grad_enabled,
    is_inference_mode_enabled=torch.is_inference_mode_enabled,
    increment_version=private.increment_version,
    default_dtype=torch.get_default_dtype,
    default_device=private.default_tensor_device,
    empty_on_cpu=private.empty_strided_on_cpu,
    empty_on_gpu=private.empty_strided_on_gpu,
    current_gpu=private.current_gpu,
    gpu_indices=_GPU_INDICES,
    empty=_empty,
    key_takers=key_takers,
    batch_takers=batch_takers,
)
isolated(lambda: entry.use_torch(TORCH))  # it makes a tensor, which must be a plain one


class Sampler(bytes):
    """A way of drawing, in the form that the entry takes, with the dtypes that it accepts.

    The elementwise ones are in csrc/distributions, and those for rows in csrc/ops.
    """

    name: str

    def __new__(
        cls,
        name: str,
        results: Sequence[torch.dtype],
        operands: Sequence[torch.dtype] = (),
        default: torch.dtype | None = None,
    ) -> Sampler:
        sampler = super().__new__(
            cls, entry.sampler(name, tuple(results), tuple(operands), default)
        )
        sampler.name = name
        return sampler


def use_cpu_path(name: str) -> None:
    global cpu_path
    if name not in cpu_paths:
        raise ImportError(
            f"TORCHRAND_CPU={name!r} is not a path that this CPU can run: "
            f"choose from {', '.join(cpu_paths)}"
        )
    entry.use_cpu_path(name)
    cpu_path = name


cpu_paths = entry.cpu_paths().split()
cpu_path = ""
use_cpu_path(os.environ.get("TORCHRAND_CPU") or cpu_paths[0])
