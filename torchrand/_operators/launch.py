"""How an operator's kernel calls the entry."""

import torch
from torch import Tensor

from .._arguments.devices import draws_through_cpu
from .._arguments.memory import check_apart, check_storage
from .._arguments.shapes import Sizes
from .._kernels import cuda
from .._kernels.native import Sampler, entry
from .._torch import private
from .through_cpu import launch_through_cpu, on_cpu

# One key may be held as two integers, which is how the entry gives it back.
Key = Tensor | tuple[int, int]


class Refused(ValueError):
    """The entry will not draw with these arguments. An operator's own checks can say why."""


def key_tensor(key: Key) -> Tensor:
    return key if isinstance(key, Tensor) else torch.tensor(key, dtype=torch.int64, device="cpu")


def launch(
    sampler: Sampler,
    out: Tensor,
    key: Key,
    operands: tuple[object, ...],
    mask_shape: Sizes | None = None,
    window_shape: Sizes | None = None,
    window_start: Sizes | None = None,
    is_new: bool = True,
) -> None:
    """Draws into `out`, or else writes nothing and raises.

    The entry declines some valid calls too, which are put into a form that it takes.
    """
    if out.is_meta:
        return
    if not out.is_cpu and draws_through_cpu(out.device):
        geometry = mask_shape, window_shape, window_start
        return launch_through_cpu(launch, sampler, out, key, operands, *geometry)
    window = None if window_shape is window_start is None else (window_shape, window_start)
    run = entry.run_kernel_unchecked if is_new else entry.run_kernel
    if run(sampler, out, operands, mask_shape, window, key) is not None:
        return
    key = in_memory(on_cpu(key_tensor(key)))
    operands = tuple(in_memory(x) if isinstance(x, Tensor) else x for x in operands)
    tensors = [x for x in (key, *operands) if isinstance(x, Tensor)]
    if all(x.layout is torch.strided and not x.is_nested for x in (out, *tensors)):
        if not is_new:
            check_storage(sampler.name, "the output", out)
            check_apart(sampler.name, out, tensors)
        goes_by_value = key.is_cpu and key.numel() == 2 and not cuda.is_capturing(out.device)
        if not goes_by_value:
            key = cuda.moved(sampler.name, key, out.device)
        if entry.run_kernel_unchecked(sampler, out, operands, mask_shape, window, key) is not None:
            return
    raise Refused(f"torchrand.{sampler.name}: invalid arguments")


def in_memory(tensor: Tensor) -> Tensor:
    """The same values, in a tensor whose memory holds them as they are."""
    if private.is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg()
