"""Lists of tensors on their way to the entry: their shards, their devices and their checks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from .._arguments.devices import CPU
from .._arguments.errors import bad_type, bad_value
from .._arguments.limits import as_list
from .._arguments.memory import check_disjoint, check_storage, check_writable, is_concrete
from .._arguments.tensors import check_tensor
from .._elementwise.dtensor import Block, is_dtensor
from .._kernels.native import entry
from .._operators.through_cpu import on_cpu, sent
from .._record.listening import listed
from .._torch import fsdp, private

if TYPE_CHECKING:
    from .._kernels._entry import UpdateCall

T = TypeVar("T")
UNORDERED = Mapping, set, frozenset
Window = tuple[Sequence[int], Sequence[int]]
Windows = list[Window] | None
# An operator's windows are those of its tensors, end to end.
WINDOWS = "SymInt[]? window_shapes=None, SymInt[]? window_starts=None"


def as_tensors(function: str, name: str, tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    """A dict would give its names, and a set has no order for the draws to follow."""
    if not isinstance(tensors, Tensor | Iterable) or isinstance(tensors, UNORDERED):
        raise bad_type(function, name, "a tensor, or a sequence or iterator of them", tensors)
    return [tensors] if isinstance(tensors, Tensor) else as_list(function, name, tensors)


def check_own(function: str, tensors: list[Tensor]) -> None:
    """Each must be listed once, and be the model's own."""
    if len({id(x) for x in tensors}) != len(tensors):
        raise ValueError(f"torchrand.{function}: a tensor is listed twice")
    if not torch.compiler.is_dynamo_compiling() and fsdp.has_gathered_copy(tensors):
        raise ValueError(
            f"torchrand.{function}: a tensor is a copy that FSDP has gathered for a forward, and "
            "will throw away. Call reshard() on each sharded module, and then take the parameters"
        )


def local_parts(
    function: str, lists: Mapping[str, list[Tensor]]
) -> tuple[list[list[Tensor]], list[int] | None, list[int] | None]:
    """The lists with this rank's block of each DTensor, and the windows of the first."""
    columns = list(lists.values())
    if not any([is_dtensor(x) for x in itertools.chain(*columns)]):
        return columns, None, None
    local: list[list[Tensor]] = [[] for _ in lists]
    shapes: list[int] = []
    starts: list[int] = []
    for i, first in enumerate(columns[0]):
        shapes += first.shape
        starts += Block(function, first).start if is_dtensor(first) else [0] * first.dim()
        for name, column, own in zip(lists, columns, local, strict=True):
            x = column[i]
            if _placing(x) != _placing(first):
                needs = f"be placed as its tensor is, {_placing(first)}"
                raise bad_value(function, f"{name}[{i}]", needs, _placing(x))
            own.append(x.to_local() if is_dtensor(x) else x)
    return local, shapes, starts


def _placing(x: Tensor) -> object:
    return (x.device_mesh, x.placements, tuple(x.shape)) if is_dtensor(x) else "on one device"


@contextlib.contextmanager
def sharded_writes(tensors: Sequence[Tensor], local: Sequence[Tensor]) -> Iterator[None]:
    """Tells autograd of the DTensors whose local tensors are written, even after an interrupt."""
    is_traced = torch.compiler.is_dynamo_compiling()
    pairs = [] if is_traced else zip(tensors, local, strict=True)
    sharded = [(x, own) for x, own in pairs if is_dtensor(x) and not own.is_inference()]
    before = [private.version_of(own) for _, own in sharded]
    try:
        yield
    finally:
        if before != [private.version_of(own) for _, own in sharded]:
            torch.autograd.graph.increment_version([x for x, _ in sharded])


def windows_of(
    function: str, tensors: list[Tensor], shapes: list[int] | None, starts: list[int] | None
) -> Windows:
    if shapes is None and starts is None:
        return None
    ends = list(itertools.accumulate([x.dim() for x in tensors], initial=0))
    if shapes is None or starts is None or not len(shapes) == len(starts) == ends[-1]:
        needs = f"each have the {ends[-1]} dimensions of the tensors"
        raise bad_value(function, "window_shapes and window_starts", needs, (shapes, starts))
    if min([*shapes, *starts], default=0) < 0:
        raise bad_value(function, "a window", "not be negative", (shapes, starts))
    return [(shapes[a:b], starts[a:b]) for a, b in itertools.pairwise(ends)]


def by_device(tensors: list[Tensor]) -> dict[torch.device, Callable[[list[T]], list[T]]]:
    """For each device that has memory, a function that picks its tensors' entries from a list."""
    devices = [CPU if x.is_cpu else x.device for x in tensors]
    distinct = set(devices)

    def picker(device: torch.device) -> Callable[[list[T]], list[T]]:
        if len(distinct) == 1:
            return list
        own = [each == device for each in devices]
        return lambda values: list(itertools.compress(values, own))

    return {device: picker(device) for device in distinct if device.type != "meta"}


def check_lists(
    function: str,
    lists: Mapping[str, Sequence[Tensor]],
    dtypes: Sequence[torch.dtype],
    other_dtypes: Mapping[str, Sequence[torch.dtype]] | None = None,
) -> None:
    """Each list must match the first, and unless `other_dtypes` names it, in its dtypes too."""
    (first_name, firsts), *_ = lists.items()
    for name, column in lists.items():
        if len(column) != len(firsts):
            raise bad_value(function, name, f"have the {len(firsts)} of {first_name}", len(column))
        for i, (x, first) in enumerate(zip(column, firsts, strict=True)):
            own = (other_dtypes or {}).get(name)
            check_tensor(function, f"{name}[{i}]", x, dtypes if column is firsts else own)
            if is_dtensor(x) != is_dtensor(first):
                needs = f"a DTensor only if {first_name}[{i}] is. Does FSDP need a reshard()?"
                raise bad_type(function, f"{name}[{i}]", needs, x)
            if is_concrete(x) and x.is_neg():
                raise bad_value(function, f"{name}[{i}]", "not be a negated view", "one")
            ours, theirs = ((tuple(y.shape), y.device, y.dtype) for y in (first, x))
            is_wide = torch.float64 in (x.dtype, first.dtype)
            if ours[:2] != theirs[:2] or (ours != theirs and (own is None or is_wide)):
                raise bad_value(
                    function, f"{name}[{i}]", f"match {first_name}[{i}], {ours}", theirs
                )


def run(
    function: str,
    calls: list[UpdateCall],
    written: list[Tensor],
    check: Callable[[], list[Tensor]],
) -> None:
    """Makes all the calls, or none.

    If the entry declines, `check` says what is wrong, or else gives the tensors that are only read.
    """
    if not entry.update(calls, written, False):
        read = check()
        for x in written:
            check_writable(function, x)
        for x in [x for _, columns, *_ in calls for column in columns for x in column]:
            check_storage(function, "a tensor", x)
        check_disjoint(function, written, read)
        if not _update_through_cpu(function, calls, written):
            raise ValueError(f"torchrand.{function}: the kernels cannot read one of the tensors")


@torch.no_grad()
def _update_through_cpu(function: str, calls: list[UpdateCall], written: list[Tensor]) -> bool:
    """Makes checked calls, on copies of any tensors whose device has no kernels."""
    tensors = {id(x): x for _, columns, *_ in calls for column in columns for x in column}
    copies = {name: on_cpu(x) for name, x in tensors.items()}
    own = [
        (name, tuple([copies[id(x)] for x in column] for column in columns), windows, settings)
        for name, columns, windows, settings in calls
    ]
    results = [copies.get(id(x), x) for x in written]
    if not entry.update(own, results, True):
        return False
    for x, result in zip(written, results, strict=True):
        if result is not x:
            x.copy_(sent(function, result, x.device))
    return True


def apart_from(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    """The sources that are not their own targets, as they are in an update in place."""
    pairs = zip(targets, sources, strict=True)
    return [y for x, y in pairs if not (x is y or x.is_meta or x.is_set_to(y))]


def list_draw(function: str, x: Tensor, keys: Tensor, window: Window | None) -> None:
    """Tells any record that `x` has used these keys, which have the shape (m, 2)."""
    (whole, start), rows = window or (x.shape, [0] * x.dim()), len(keys)
    listed(function, x, keys, (rows, *x.shape), None, (rows, *whole), (0, *start))
