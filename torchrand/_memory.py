"""Whether a tensor may be written: torch's rules for leaves, and overlap."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _private


def is_parameter(tensor: Tensor) -> bool:
    """Whether autograd accumulates into this tensor, or into what it is a view of."""
    base = _private.base_of(tensor)
    accumulates = (tensor.requires_grad and tensor.is_leaf) or (base.requires_grad and base.is_leaf)
    return accumulates and not _private.transforming()


def is_concrete(tensor: Tensor) -> bool:
    """Whether its values and address are there to look at."""
    return not (
        torch.compiler.is_compiling() or _private.is_special(tensor) or _private.transforming()
    )


def check_not_leaf(function: str, tensor: Tensor) -> None:
    if torch.is_grad_enabled() and is_concrete(tensor) and is_parameter(tensor):
        raise RuntimeError(
            f"torchrand.{function}: a leaf tensor that requires grad, or a view of one, "
            "cannot be changed in place"
        )


def check_writable(function: str, out: Tensor, read: Sequence[object]) -> None:
    """Refuses an output that overlaps itself, or partly overlaps a tensor among `read`."""
    if not is_concrete(out) or out.numel() == 0:
        return
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"torchrand.{function}: an inference tensor cannot be changed outside inference mode"
        )
    if out.is_neg():
        raise ValueError(f"torchrand.{function}: the output is a negated view: clone it first")
    if not out.is_contiguous() and _overlaps_itself(out):
        raise ValueError(
            f"torchrand.{function}: the output overlaps itself (shape {tuple(out.shape)}, "
            f"strides {out.stride()}): clone it first"
        )
    for other in read:
        if isinstance(other, Tensor) and other is not out and _partly_overlaps(out, other):
            raise ValueError(
                f"torchrand.{function}: the output partly overlaps an input: clone one first"
            )


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, size) of each dimension longer than 1."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride * tensor.element_size(), size) for stride, size in pairs if size > 1]


def _span(tensor: Tensor, period: int = 2**64) -> int:
    """How many bytes it reaches over, leaving out whole periods."""
    reach = sum(stride * (size - 1) for stride, size in _axes(tensor) if stride % period)
    return reach + tensor.element_size()


def _addresses(tensor: Tensor) -> Tensor:
    """Every element's address, sorted. Only layouts that no stride argument settles pay for it."""
    addresses = torch.tensor([tensor.data_ptr()], device="cpu")
    for stride, size in _axes(tensor):
        steps = torch.arange(size if stride else 1, device="cpu") * stride
        addresses = (addresses[:, None] + steps).flatten()
    return addresses.sort().values


def nests(axes: list[tuple[int, int]], width: int) -> bool:
    """Whether each stride clears all that the smaller ones reach, which rules out overlap."""
    for stride, size in sorted(axes):
        if stride < width:
            return False
        width += stride * (size - 1)
    return True


def _overlaps_itself(tensor: Tensor) -> bool:
    axes = _axes(tensor)
    if nests(axes, tensor.element_size()):
        return False
    return min(axes)[0] == 0 or bool((_addresses(tensor).diff() == 0).any())


def _partly_overlaps(out: Tensor, other: Tensor) -> bool:
    if not is_concrete(other) or other.device != out.device or other.numel() == 0:
        return False
    gap = other.data_ptr() - out.data_ptr()
    if not -_span(other) < gap < _span(out):
        return False
    if gap == 0 and other.dtype == out.dtype and _axes(other) == _axes(out):
        return False
    for period, _ in _axes(out):  # slices of one tensor take turns within one of its strides
        if _span(out, period) <= gap % period <= period - _span(other, period):
            return False
    written, begins = _addresses(out), _addresses(other)
    first = torch.searchsorted(written, begins - out.element_size(), right=True)
    return bool((first < torch.searchsorted(written, begins + other.element_size())).any())
