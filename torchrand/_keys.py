"""Keys: making them, checking them and deriving new ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, _gpu, _native
from ._checks import Device
from ._operator import Operator

Integers = int | Sequence[Any] | Tensor

_KEY_DTYPES = (torch.int64, torch.uint64)
_TAG_SPLIT, _TAG_FOLD_IN = 2, 3  # as in csrc/core/philox.h


def as_key(function: str, name: str, key: Any) -> Tensor:
    """A checked key, as int64."""
    _checks.check_tensor(function, name, key, _KEY_DTYPES)
    if key.dim() == 0 or key.shape[-1] != 2:
        raise _checks.bad_value(function, name, "have shape (..., 2)", tuple(key.shape))
    return key if key.dtype is torch.int64 else key.view(torch.int64)


def check_batch(function: str, keys: Sequence[int], shape: Sequence[int]) -> None:
    """That keys of the shape `keys` have one row for each of the leading rows of `shape`."""
    batch = len(keys) - 1
    if batch and tuple(keys[:-1]) != tuple(shape[:batch]):
        needs = f"have a batch shape that starts the draw's shape {tuple(shape)}"
        raise _checks.bad_value(function, "key", needs, f"shape {tuple(keys)}")


def signed(function: str, name: str, value: object) -> int:
    """The int64 with the bits of an integer in [-2**63, 2**64)."""
    number = _checks.as_integer(function, name, value)
    if not -(2**63) <= number < 2**64:
        raise _checks.bad_value(function, name, "be in [-2**63, 2**64)", number)
    return number - 2**64 if number >= 2**63 else number


def _nested(function: str, name: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_nested(function, name, each) for each in value]
    return signed(function, name, value)


def _as_int64(function: str, name: str, value: Integers, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        _checks.check_tensor(function, name, value, _checks.INTEGER)
        return value.to(device, torch.int64)
    numbers = _nested(function, name, value)
    if isinstance(numbers, list):
        return torch.tensor(numbers, dtype=torch.int64, device=device)
    return torch.full((), numbers, dtype=torch.int64, device=device)


def key(seed: Integers, offset: Integers = 0, *, device: Device | None = None) -> Tensor:
    """The key of a seed and an offset: an int64 tensor of shape (..., 2).

    Each is an integer in [-2**63, 2**64), or a sequence or tensor of them; they broadcast. The key
    is on `device`, else where a tensor argument is, else on the CPU.
    """
    if device is None:
        given = [x.device for x in (seed, offset) if isinstance(x, Tensor) and not x.is_cpu]
        device = given[0] if given else "cpu"
    device = _checks.as_device("key", "device", device)
    seeds = _as_int64("key", "seed", seed, device)
    offsets = _as_int64("key", "offset", offset, device)
    shape = _checks.broadcast("key", {"seed": seeds.shape, "offset": offsets.shape})
    return torch.stack([seeds.expand(shape), offsets.expand(shape)], dim=-1)


def _run_child(out: Tensor, parent: Tensor, index: Tensor, tag: int) -> None:
    part = torch.arange(2 * tag, 2 * tag + 2, device=out.device)
    params = [parent[..., :1], parent[..., 1:], index, part]
    _native.draw("child_key", out, part, params)  # any key will do: this sampler draws nothing


# `parent` has the result's shape, and `index` broadcasts to it.
_child_key = Operator(
    "_child_key",
    "Tensor parent, Tensor index, int tag",
    check=lambda parent, *_: as_key("fold_in", "key", parent),
    allocate=lambda parent, *_: parent.new_empty(parent.shape),
    run=_run_child,
)


def _children(function: str, parent: Tensor, index: Tensor, tag: int) -> Tensor:
    batch = _checks.broadcast(function, {"the key's batch": parent.shape[:-1], "data": index.shape})
    return _child_key(parent.expand(*batch, 2), index.unsqueeze(-1), tag)


def split(key: Tensor, num: int = 2) -> Tensor:
    """`num` keys, independent of each other and of `key`, with shape (num, *key.shape)."""
    key, num = as_key("split", "key", key), _checks.as_count("split", "num", num)
    index = torch.arange(num, device=key.device).reshape(num, *[1] * (key.dim() - 1))
    return _children("split", key, index, _TAG_SPLIT)


def fold_in(key: Tensor, data: Integers) -> Tensor:
    """An independent key for each value of `data`, which broadcasts with the key's batch."""
    key = as_key("fold_in", "key", key)
    if isinstance(data, Tensor) and key.is_cpu:
        key = _gpu.moved("fold_in", key, data.device)
    return _children("fold_in", key, _as_int64("fold_in", "data", data, key.device), _TAG_FOLD_IN)
