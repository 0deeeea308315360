"""The native entry, which csrc/ops/entry.cpp defines."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

def draw(
    sampler: bytes,
    use: int,
    out: Any,
    size: Any,
    dtype: Any,
    device: Any,
    operands: tuple[Any, ...],
    mask_shape: Any,
    window: Any,
    generator: Any,
    key: Any,
    /,
) -> Any:
    """Checks the arguments, allocates the result, takes the key and draws, on the CPU or a GPU.

    `use` is one of the constants in native.py. `operands` are the sampler's inputs and then its
    parameters. The other arguments are the public functions' own, unchecked, with two additions to
    `size`. Beside `out`, it may be `...` for whatever size that has. For a draw on rows, it gives
    only the dimensions that the draw decides.

    It returns the result. If autograd must record the draw, it returns the result and its key,
    which is two integers if it is a single one on the CPU.

    It declines a call by returning None, and has then written nothing and moved no generator.
    """

def is_watched() -> bool:
    """Whether a mode, transform, profiler, tracer or record would miss a direct draw."""

def set_recording(is_open: bool, /) -> None:
    """Says whether this thread has a record open."""

def can_read(tensor: object, /) -> bool:
    """Whether nothing is watching, and this is a plain tensor that the kernels could read."""

def advance(state: Tensor, positions: int, /) -> tuple[int, int]:
    """Returns a Generator's state on the CPU, and moves it on in place."""

def fold_in(seed: int, data: int, /) -> tuple[int, int]:
    """torchrand.fold_in(torchrand.key(seed), data), with no tensors."""

def find_invalid(sampler: bytes, dtype: torch.dtype, params: tuple[Any, ...], /) -> int:
    """The first row-major index of the broadcast CPU parameters that the sampler refuses, or -1."""

def sampler(
    name: str,
    results: tuple[torch.dtype, ...],
    operands: tuple[torch.dtype, ...],
    default: torch.dtype | None,
    /,
) -> bytes:
    """The sampler of this name, for results and tensor operands of these dtypes."""

def use_key_kernel(kernel: object, /) -> None:
    """Has default keys drawn by kernel(tensor, low, high), or for None by aten::random_."""

def use_gpu_keys(take: Callable[[int], tuple[int, int] | None] | None, /) -> None:
    """Has take(index) give the default key of a draw on a GPU, or None for the CPU's."""

def use_gpu(address: int, serves: Callable[[int], bool], /) -> None:
    """Takes the CUDA library's table. `serves` is asked once about each device, by its index."""

def use_torch(names: object, /) -> None: ...
def cpu_paths() -> str: ...
def use_cpu_path(name: str, /) -> None: ...
