"""Keys: making them, checking them and deriving new ones."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments.devices import Device, as_device
from .._arguments.dtypes import INTEGER
from .._arguments.errors import OutOfRange, bad_value
from .._arguments.limits import MOST_INTEGERS, check_count, count_of
from .._arguments.numbers import as_count, as_integer
from .._arguments.shapes import broadcast
from .._arguments.tensors import check_tensor
from .._kernels import cuda
from .._kernels.native import Sampler, entry
from .._operators.launch import launch
from .._operators.operator import Operator
from .._operators.through_cpu import on_cpu

Integers = int | Sequence["Integers"] | Tensor

_KEY_DTYPES = (torch.int64, torch.uint64)
_TAG_SPLIT, _TAG_FOLD_IN = 2, 3  # as in csrc/core/philox.h


def as_key(function: str, name: str, key: Tensor) -> Tensor:
    """A checked key, as int64."""
    check_tensor(function, name, key, _KEY_DTYPES)
    if key.dim() == 0 or key.shape[-1] != 2:
        raise bad_value(function, name, "have shape (..., 2)", tuple(key.shape))
    return key if key.dtype is torch.int64 else key.view(torch.int64)


def as_one_key(function: str, key: Tensor) -> Tensor:
    """A checked key that is no batch, on the CPU."""
    key = as_key(function, "key", key)
    if key.dim() != 1:
        raise bad_value(function, "key", "be one key, of shape (2,)", tuple(key.shape))
    return key.cpu()


def check_key_batch(function: str, keys: Sequence[int], shape: Sequence[int]) -> None:
    """Checks that keys of the shape `keys` have one row for each of the leading rows of `shape`."""
    batch = len(keys) - 1
    if batch and tuple(keys[:-1]) != tuple(shape[:batch]):
        needs = f"have a batch shape that starts the draw's shape {tuple(shape)}"
        raise bad_value(function, "key", needs, f"shape {tuple(keys)}")


def as_signed(function: str, name: str, value: object) -> int:
    """The int64 with the bits of an integer in [-2**63, 2**64)."""
    number = as_integer(function, name, value)
    if not -(2**63) <= number < 2**64:
        raise bad_value(function, name, "be in [-2**63, 2**64)", number)
    return number - 2**64 if number >= 2**63 else number


def _nested(function: str, name: str, value: object, wraps: bool) -> int | list[Integers]:
    if type(value) is int and -(2**63) <= value < 2**63:
        return value
    check_count(function, name, count_of(value), MOST_INTEGERS)
    if not isinstance(value, int | list | tuple) and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_nested(function, name, each, wraps) for each in value]
    number = as_signed(function, name, value)
    if not wraps and number != value:
        raise OutOfRange(f"torchrand.{function}: {name} must fit in an int64, got {value}")
    return number


def as_int64(
    function: str, name: str, value: Integers, device: torch.device, wraps: bool = True
) -> Tensor:
    """With `wraps`, a number of 2**63 or more becomes the int64 that has its bits."""
    if isinstance(value, Tensor):
        check_tensor(function, name, value, INTEGER)
        signed = value.to(device, torch.int64)
        if wraps or value.dtype is not torch.uint64:
            return signed
        return signed.masked_fill(signed < 0, 2**63 - 1)  # which is past any end
    numbers = _nested(function, name, value, wraps)
    if isinstance(numbers, list):
        return torch.tensor(numbers, dtype=torch.int64, device=device)
    return torch.full((), numbers, dtype=torch.int64, device=device)


def key(seed: Integers, offset: Integers = 0, *, device: Device | None = None) -> Tensor:
    """The key of a seed and an offset. A draw from a key is the same every time, everywhere.

    Args:
        seed: An integer in [-2**63, 2**64), or a sequence or tensor of them for a batch of keys.
        offset: The position in the seed's stream at which a draw starts. It broadcasts with `seed`.
        device: Where the key is. By default that is where a tensor argument is, or else the CPU.

    Returns:
        An int64 tensor of shape `(*batch, 2)`.

    Example:
        >>> tr.key([7, 8], offset=16)
        tensor([[ 7, 16],
                [ 8, 16]])
    """
    if device is None:
        given = [x.device for x in (seed, offset) if isinstance(x, Tensor) and not x.is_cpu]
        device = given[0] if given else "cpu"
    device = as_device("key", "device", device)
    seeds = as_int64("key", "seed", seed, device)
    offsets = as_int64("key", "offset", offset, device)
    shape = broadcast("key", {"seed": seeds.shape, "offset": offsets.shape})
    return torch.stack([seeds.expand(shape), offsets.expand(shape)], dim=-1)


_CHILD_KEY = Sampler("child_key", [torch.int64], _KEY_DTYPES)


def _run_child(out: Tensor, parent: Tensor, index: Tensor, tag: int) -> None:
    parent = on_cpu(parent)
    part = torch.arange(2 * tag, 2 * tag + 2, device=parent.device)
    params = parent[..., :1], parent[..., 1:], index, part
    launch(_CHILD_KEY, out, part, params)  # any key will do: this sampler draws nothing


# `parent` has the result's shape, and `index` broadcasts to it.
_child_key = Operator(
    "_child_key",
    "Tensor parent, Tensor index, int tag",
    check=lambda parent, *_: as_key("fold_in", "key", parent),
    allocate=lambda parent, *_: parent.new_empty(parent.shape),
    run=_run_child,
)


def _children(function: str, parent: Tensor, index: Tensor, tag: int) -> Tensor:
    batch = broadcast(function, {"the key's batch": parent.shape[:-1], "data": index.shape})
    return _child_key(parent.expand(*batch, 2), index.unsqueeze(-1), tag)


def split(key: Tensor, num: int = 2) -> Tensor:
    """Derives keys that are independent of each other and of `key`.

    Args:
        key: A key, or a batch of keys.
        num: How many keys to derive from each.

    Returns:
        The keys, of shape `(num, *key.shape)`.

    Example:
        >>> for_weights, for_dropout = tr.split(tr.key(0))
        >>> torch.equal(tr.rand(4, key=for_weights), tr.rand(4, key=for_dropout))
        False
    """
    if not is_dynamo_compiling() and (keys := entry.split(key, num)) is not None:
        return keys
    key, num = as_key("split", "key", key), as_count("split", "num", num)
    index = torch.arange(num, device=key.device).reshape(num, *[1] * (key.dim() - 1))
    return _children("split", key, index, _TAG_SPLIT)


def fold_in(key: Tensor, data: Integers) -> Tensor:
    """Derives an independent key for each value of `data`, such as a step or a sample's index.

    Args:
        key: A key, or a batch of keys.
        data: An integer, or a sequence or tensor of them that broadcasts with the key's batch.

    Returns:
        The keys, of shape `(*batch, 2)`.

    Example:
        >>> keys = tr.fold_in(tr.key(0), torch.arange(5))
        >>> torch.equal(keys[3], tr.fold_in(tr.key(0), 3))
        True
    """
    if not is_dynamo_compiling() and (keys := entry.fold_in(key, data)) is not None:
        return keys
    key = as_key("fold_in", "key", key)
    if isinstance(data, Tensor) and key.is_cpu:
        key = cuda.moved("fold_in", key, data.device)
    index = as_int64("fold_in", "data", data, key.device)
    keys = None if is_dynamo_compiling() else entry.fold_in(key, index)
    return _children("fold_in", key, index, _TAG_FOLD_IN) if keys is None else keys
