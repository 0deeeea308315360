"""Some values of a permutation, without making it."""

from __future__ import annotations

import torch
from torch import Tensor

from .._arguments.errors import OutOfRange, bad_value
from .._arguments.numbers import as_count
from .._operators.launch import Key
from .._operators.library import define_composite
from .._operators.operator import Operator
from .._operators.through_cpu import whole_on_cpu
from .._record.listening import listed
from .._sources.keys import Integers, as_int64, as_key
from .._sources.source import parse_source
from .._torch import private
from .._torch.compiler import is_known
from . import gpu_rows
from .permutations import LONGEST, fill_permutation

_FUNCTION = "permute"


def _run(out: Tensor, index: Tensor, key: Key, n: int) -> None:
    if out.is_meta or out.numel() == 0:
        return
    outside = (index < -n) | (index >= n)
    if not index.is_cpu:
        private.assert_async(~outside.any(), "torchrand.permute: an index is out of range")
    elif outside.any():
        found = index[outside][0].item()
        raise OutOfRange(f"torchrand.permute: index must be in [-n, n) for n = {n}, got {found}")
    if n > gpu_rows.LONGEST_SORTED:
        gpu_rows.encipher(out, key, index % n, n)
    else:
        whole = out.new_empty((*out.shape[:-1], n))
        fill_permutation(whole, key, n)
        torch.gather(whole, -1, index % n, out=out)


# `index` has a row for each key.
_permute = Operator(
    "_permute",
    "Tensor index, Tensor key, SymInt n",
    allocate=lambda index, *_: index.new_empty(index.shape),
    run=_run,
    covers=lambda index, _, n: (*index.shape[:-1], n),
)


@whole_on_cpu("index")
def permute(index: Integers, n: int, *, key: Tensor) -> Tensor:
    """Computes `randperm(n, key=key)[..., index]`, in time and memory that do not grow with `n`.

    Args:
        index: An integer in [-n, n), or a sequence or tensor of them.
        n: The permutation's length, which is below 2**45.
        key: A key, or a batch of keys for a permutation each.

    Returns:
        An int64 tensor of shape `(*batch, *index.shape)`, on a tensor index's device or the key's.

    Example:
        >>> tr.permute([0, 1, -1], 5, key=tr.key(1))
        tensor([2, 4, 1])
    """
    key, n = as_key(_FUNCTION, "key", key), as_count(_FUNCTION, "n", n)
    if is_known(n > LONGEST):
        raise bad_value(_FUNCTION, "n", f"be at most {LONGEST}", n)
    device = index.device if isinstance(index, Tensor) else key.device
    index, rows = as_int64(_FUNCTION, "index", index, device, wraps=False), key.shape[:-1]
    key = parse_source(_FUNCTION, None, key).take_key(rows, (*rows, n), device)
    values = _permute(index.reshape(-1).expand(*rows, -1), key, n)
    return listed(_FUNCTION, values.view((*rows, *index.shape)), key, (*rows, n))


define_composite("permute", "Tensor index, Tensor key, SymInt n", permute)
