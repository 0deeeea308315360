"""The native entry, which csrc/ops/entry.cpp defines.

Each function that draws checks its arguments, allocates any result, takes the key and launches, on
the CPU or a GPU. Its `operands` are the sampler's inputs and then its parameters. Its other
arguments are the public functions' own, unchecked. It declines a call by returning None, and has
then written nothing and moved no generator. All but the two for kernels skip torch's dispatcher,
and so decline a subclass, and any call while `is_watched()`.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

UpdateCall: TypeAlias = tuple[str, tuple[list[Tensor], ...], object, object]

# A result that autograd must record comes with its key. A single one on the CPU is two integers.
_Recordable: TypeAlias = Tensor | tuple[Tensor, Tensor | tuple[int, int]] | None

def draw_new(
    sampler: bytes,
    size: object,
    dtype: object,
    device: object,
    operands: tuple[object, ...],
    window: object,
    generator: object,
    key: object,
    /,
) -> _Recordable:
    """Draws a new tensor from a distribution."""

def draw_like(
    sampler: bytes,
    input: object,
    dtype: object,
    device: object,
    operands: tuple[object, ...],
    window: object,
    generator: object,
    key: object,
    /,
) -> Tensor | None:
    """Draws a new tensor of the input's shape and layout. It declines if a gradient is needed."""

def draw_out(
    sampler: bytes,
    out: Tensor,
    size: object,
    dtype: object,
    device: object,
    operands: tuple[object, ...],
    window: object,
    generator: object,
    key: object,
    /,
) -> Tensor | None:
    """Draws into `out`, if that is what draw_new would allocate and no gradient is needed."""

def fill(
    sampler: bytes,
    tensor: Tensor,
    operands: tuple[object, ...],
    window: object,
    generator: object,
    key: object,
    /,
) -> Tensor | None:
    """Draws into a tensor of any shape. It declines if a gradient is needed."""

def draw_rows(
    sampler: bytes,
    size: object,
    dtype: object,
    device: object,
    operands: tuple[object, ...],
    window: object,
    generator: object,
    key: object,
    /,
) -> Tensor | None:
    """Makes a choice, permutation or crop. `size` has only the dimensions that the draw decides."""

def perturb(
    sampler: bytes,
    out: Tensor | None,
    dtype: object,
    operands: tuple[object, ...],
    mask: object,
    window: object,
    generator: object,
    key: object,
    /,
) -> _Recordable:
    """Applies a dropout, noise or rounding, into `out` or a new tensor."""

def skip(
    sampler: bytes,
    operands: tuple[object, ...],
    mask: object,
    window: object,
    generator: object,
    key: object,
    /,
) -> Tensor | None:
    """Moves the source as `perturb` would, and returns the first input untouched."""

def redraw(
    sampler: bytes, operands: tuple[object, ...], mask: object, window: object, key: object, /
) -> Tensor | None:
    """Repeats `perturb` in backward. The key may be two integers, and the window any tuple."""

def run_kernel(
    sampler: bytes,
    out: Tensor,
    operands: tuple[object, ...],
    mask: object,
    window: object,
    key: object,
    /,
) -> Tensor | None:
    """Draws into `out` for an operator's kernel. With no key it takes the default one."""

def run_kernel_unchecked(
    sampler: bytes,
    out: Tensor,
    operands: tuple[object, ...],
    mask: object,
    window: object,
    key: object,
    /,
) -> Tensor | None:
    """As run_kernel, where `out` is new or otherwise known to overlap nothing."""

def update(calls: list[UpdateCall], written: list[Tensor], is_checked: bool, /) -> bool:
    """Changes lists of tensors in place, and returns True; or changes nothing, and returns False.

    A call is (name, lists, windows, settings), for tensors on one device. `windows` is None, or has
    None or (shape, start) for each tensor. csrc/ops/update_readers.h has each name's lists, and the
    attributes that it reads from `settings`. Unless `is_checked`, it declines what may overlap.
    With the write, it increments the versions of the tensors in `written`.
    """

def attend(
    tensors: tuple[object, ...], window: tuple[object, object], numbers: tuple[float, ...], /
) -> bool:
    """Makes a pass of attention on the CPU, or returns False if it cannot read a tensor.

    The tensors are (q, k, v, mask, out, dq, dk, dv, dmask, key), as in a Problem. In forward the
    gradients are None, and in backward `out` is its own gradient. The numbers are p, is_causal, and
    the factors of the queries and of the keys.
    """

def is_watched() -> bool:
    """Whether a mode, transform, profiler, tracer or record would miss a direct draw."""

def set_recording(is_open: bool, /) -> None:
    """Says whether this thread has a record open."""

def set_in_region(is_inside: bool, /) -> None:
    """Says whether this thread is in a forward or a recomputation that is being followed."""

def may_be_replayed() -> bool:
    """Whether this thread is in such a region, or inside an autograd Function's forward."""

def default_cpu_key() -> tuple[int, int]:
    """Draws a key from torch's generator on the CPU."""

def can_read(*tensors: object) -> bool:
    """Whether nothing is watching, and these are plain tensors that the kernels could read."""

def advance(state: Tensor, positions: int, /) -> tuple[int, int]:
    """Returns a Generator's state on the CPU, and moves it on in place."""

def split(keys: object, num: object, /) -> Tensor | None:
    """torchrand.split, for int64 keys on the CPU."""

def fold_in(keys: object, data: object, /) -> Tensor | None:
    """torchrand.fold_in, for int64 keys on the CPU, and an int or an int64 tensor."""

def fold_into_seed(seed: int, data: int, /) -> Tensor:
    """torchrand.fold_in(torchrand.key(seed), data), which no mode sees."""

def find_invalid(sampler: bytes, dtype: torch.dtype, params: tuple[Tensor, ...], /) -> int:
    """The first row-major index of the broadcast CPU parameters that the sampler refuses, or -1."""

def find_fault(
    sampler: bytes, dtype: torch.dtype, params: tuple[float, ...], /
) -> tuple[int, str] | None:
    """The first of these numbers that the sampler refuses, and what the sampler needs of it."""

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

def use_gpu(address: int, serves: Callable[[int], bool], /) -> None:
    """Takes the CUDA library's table. `serves` is asked once about each device, by its index."""

def use_torch(names: object, /) -> None: ...
def cpu_paths() -> str: ...
def use_cpu_path(name: str, /) -> None: ...
