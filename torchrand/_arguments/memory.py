"""Memory: whether it is there, whether torch lets it be written, and whether it overlaps."""

import contextlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch import private
from .devices import draws_through_cpu
from .errors import Unavailable
from .strided import Strided, near_pairs

MOST_UNTRIED = 2**26  # elements of a result, above which `check_allocates` tries to make it


def is_parameter(tensor: Tensor) -> bool:
    """Whether autograd accumulates into this tensor, or into what it is a view of."""
    base = private.base_of(tensor)
    accumulates = (tensor.requires_grad and tensor.is_leaf) or (base.requires_grad and base.is_leaf)
    return accumulates and not private.transforming()


def as_initialiser(target: Tensor | None) -> contextlib.AbstractContextManager[object]:
    """The context for a fill. Autograd ignores a Parameter's, as in torch.nn.init."""
    is_ignored = target is not None and is_parameter(target)
    return torch.set_grad_enabled(torch.is_grad_enabled() and not is_ignored)


def is_recorded(values: Sequence[object]) -> bool:
    """Whether autograd would record an operation on these values."""
    for x in values if torch.is_grad_enabled() else ():
        if isinstance(x, Tensor) and x.requires_grad:
            return True
    return False


def is_concrete(tensor: Tensor) -> bool:
    """Whether the tensor has real memory, as a traced, batched or subclassed one may not."""
    return not (
        torch.compiler.is_compiling() or private.is_special(tensor) or private.transforming()
    )


def check_storage(function: str, name: str, tensor: Tensor) -> None:
    """Refuses a concrete tensor whose storage was freed or shrunk, as FSDP does to a parameter."""
    if not private.has_storage(tensor):
        return
    held = tensor.untyped_storage().nbytes()
    size = tensor.nbytes if tensor.is_contiguous() else _span(tensor)
    needed = tensor.storage_offset() * tensor.element_size() + size
    if held < needed and tensor.numel() > 0 and not private.is_zero_tensor(tensor):
        raise RuntimeError(
            f"torchrand.{function}: {name} needs a storage of {needed} bytes, but its own has "
            f"{held}. Was it freed?"
        )


def check_allocates(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    """Raises now, before a generator moves, if there is no memory for a large result.

    The pages are never touched, so the trial costs next to nothing.
    """
    is_traced = is_dynamo_compiling() or private.dispatch_modes() or private.jit_tracing()
    if not is_traced and math.prod(shape) > MOST_UNTRIED:
        torch.empty(shape, dtype=dtype, device=device)


def objection_to_write(out: Tensor, recorded: bool) -> str | None:
    """Why torch would not let a concrete tensor be changed in place, if it would not."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        return "an inference tensor cannot be changed outside inference mode"
    if private.is_zero_tensor(out):
        return "a zero tensor, such as a tangent of zeros, has no memory to change: clone it first"
    if recorded and is_parameter(out):
        return "a leaf tensor that requires grad, or a view of one, cannot be changed in place"
    if recorded and private.is_protected_view(out):
        return (
            "autograd cannot follow a change to a view that is one of multiple views, as chunk "
            "gives, or that was made in a custom Function or without grad: clone it first"
        )
    return None


def check_may_change(function: str, out: Tensor, recorded: bool) -> None:
    objection = objection_to_write(out, recorded) if is_concrete(out) else None
    if objection is not None:
        raise Unavailable(f"torchrand.{function}: {objection}")


def check_writable(
    function: str, out: Tensor, read: Sequence[object] = (), recorded: bool = False
) -> None:
    """Makes every check of an output, where the write is recorded by autograd or is not."""
    check_may_change(function, out, recorded)
    if is_concrete(out):
        check_apart(function, out, [x for x in read if isinstance(x, Tensor) and is_concrete(x)])


def check_apart(function: str, out: Tensor, read: Sequence[Tensor]) -> None:
    """Refuses a concrete output that overlaps itself, or partly overlaps a tensor among `read`."""
    if out.numel() == 0:
        return
    if out.is_neg():
        raise ValueError(f"torchrand.{function}: the output is a negated view: clone it first")
    if not out.is_contiguous() and _overlaps_itself(out):
        raise ValueError(
            f"torchrand.{function}: the output overlaps itself (shape {tuple(out.shape)}, "
            f"strides {out.stride()}): clone it first"
        )
    for other in read:
        if other is not out and _partly_overlaps(out, other):
            raise ValueError(
                f"torchrand.{function}: the output partly overlaps an input: clone one first"
            )


def check_disjoint(function: str, written: Sequence[Tensor], read: Sequence[Tensor]) -> None:
    """Refuses concrete outputs that share any memory with each other, or with one of `read`."""
    every = [(x, True) for x in written] + [(x, False) for x in read]
    every = [(x, is_written) for x, is_written in every if x.numel() and private.has_storage(x)]
    for pair in near_pairs([_bytes(x) for x, _ in every]):
        (x, is_written), (other, other_is_written) = (every[i] for i in pair)
        is_same = _share_addresses(x, other) and x.data_ptr() == other.data_ptr()
        if (is_written or other_is_written) and (is_same or _partly_overlaps(x, other)):
            raise ValueError(
                f"torchrand.{function}: a tensor that is written is listed twice, or overlaps "
                f"another, of shape {tuple(other.shape)}"
            )


def check_traced_disjoint(function: str, written: Sequence[Tensor]) -> None:
    """As `check_disjoint`, for fake tensors. Inductor may give each view memory of its own."""
    by_storage: dict[object, list[Tensor]] = {}
    for x in written:
        by_storage.setdefault(x.untyped_storage(), []).append(x)
    for views in [views for views in by_storage.values() if len(views) > 1]:
        with private.no_dispatch_modes():
            check_disjoint(function, list(map(_on_meta, views)), [])


def _on_meta(tensor: Tensor) -> Tensor:
    """A tensor that is laid out alike, and whose address is its offset."""
    shape, strides = ([int(n) for n in each] for each in (tensor.shape, tensor.stride()))
    memory = torch.empty(2**56, dtype=tensor.dtype, device="meta")
    return memory.as_strided(shape, strides, int(tensor.storage_offset()))


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, size) of each dimension longer than 1."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride * tensor.element_size(), size) for stride, size in pairs if size > 1]


def _bytes(tensor: Tensor) -> Strided:
    return Strided(tensor.data_ptr(), _axes(tensor), tensor.element_size())


def _span(tensor: Tensor) -> int:
    return Strided(0, _axes(tensor), tensor.element_size()).span()


def _addresses(tensor: Tensor) -> Tensor:
    """Every element's address, sorted. It is slow, and used only if the strides settle nothing."""
    addresses = torch.tensor([tensor.data_ptr()], device="cpu")
    for stride, size in _axes(tensor):
        steps = torch.arange(size if stride else 1, device="cpu") * stride
        addresses = (addresses[:, None] + steps).flatten()
    return addresses.sort().values


def _nests(axes: list[tuple[int, int]], width: int) -> bool:
    """Whether each stride clears all that the smaller ones reach, which rules out overlap."""
    for stride, size in sorted(axes):
        if stride < width:
            return False
        width += stride * (size - 1)
    return True


def _overlaps_itself(tensor: Tensor) -> bool:
    axes = _axes(tensor)
    if _nests(axes, tensor.element_size()):
        return False
    return min(axes)[0] == 0 or bool((_addresses(tensor).diff() == 0).any())


def _share_addresses(x: Tensor, other: Tensor) -> bool:
    """Whether their addresses can be compared. On XLA, for one, each storage starts at 0."""
    if x.device != other.device or not (private.has_storage(x) and private.has_storage(other)):
        return False
    return not draws_through_cpu(x.device) or x.untyped_storage() is other.untyped_storage()


def _partly_overlaps(out: Tensor, other: Tensor) -> bool:
    if not _share_addresses(out, other) or other.numel() == 0:
        return False
    gap = other.data_ptr() - out.data_ptr()
    if not -_span(other) < gap < _span(out):
        return False
    if gap == 0 and other.dtype == out.dtype and _axes(other) == _axes(out):
        return False
    for period, _ in _axes(out):  # slices of one tensor take turns within one of its strides
        if _bytes(out).span(period) <= gap % period <= period - _bytes(other).span(period):
            return False
    written, begins = _addresses(out), _addresses(other)
    first = torch.searchsorted(written, begins - out.element_size(), right=True)
    return bool((first < torch.searchsorted(written, begins + other.element_size())).any())
