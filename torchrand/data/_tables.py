"""Checks the weights and lengths that decide an order, and takes their digest."""

from __future__ import annotations

import ctypes
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.errors import bad_type, bad_value


def as_table(function: str, name: str, values: Any, count: int, of: str = "items") -> Tensor:
    """A float64 copy of one finite number, which is not negative, for each of `count` things."""
    wrong_type = bad_type(function, name, "a sequence or tensor of real numbers", values)
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__getitem__"):
        raise wrong_type
    if "complex" in str(getattr(values, "dtype", "")):
        raise wrong_type
    if isinstance(values, Tensor):
        table = values.detach().to("cpu", torch.float64, copy=True)
    else:
        if hasattr(values, "__array__"):  # torch takes no array whose strides are negative
            values = values.__array__()
            values = values if values.flags.c_contiguous else values.copy()
        elif not isinstance(values, list | tuple):
            values = list(values)  # as a Hugging Face column is, whose items are slow to index
        try:
            table = torch.tensor(values, dtype=torch.float64, device="cpu")
        except (TypeError, ValueError, OverflowError) as error:
            raise wrong_type from error
    if table.shape != (count,):
        needs = f"have one number for each of the {count} {of}"
        raise bad_value(function, name, needs, f"shape {tuple(table.shape)}")
    least, most = map(float, table.aminmax())
    if not (least >= 0 and most < math.inf):
        found = most if least >= 0 else least
        raise bad_value(function, name, "be finite and not negative", found)
    return table.contiguous()


def as_weights(function: str, values: Any, count: int, of: str = "items") -> Tensor:
    table = as_table(function, "weights", values, count, of)
    if not table.any():
        raise bad_value(function, "weights", "not all be 0", f"{count} zeros")
    return table


def running_sums(weights: Tensor) -> Tensor:
    """It works in place. The largest weight becomes 1, so that no sum overflows."""
    return weights.div_(weights.max()).cumsum_(0)


def digest_of(tables: Mapping[str, Tensor | Sequence[int]]) -> int:
    """A number above 1 that even a float holds exactly, or 0 for no tables."""
    hashed = hashlib.sha256()
    for name, table in tables.items():
        hashed.update(name.encode())
        if isinstance(table, Tensor):
            hashed.update((ctypes.c_char * table.nbytes).from_address(table.data_ptr()))
        else:
            hashed.update(repr([*table]).encode())
    return 2 + int.from_bytes(hashed.digest()[:6], "little") if tables else 0
