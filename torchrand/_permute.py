"""Permutations, and picking parts of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _checks, _dtensor, _keys, _memory, _native
from ._categorical import check_weights, choose_by_weight
from ._checks import Device, Size
from ._choosing import covered
from ._integers import RANDINT, exact_range
from ._operator import Operator, define_composite
from ._source import Source, batch_of, take_key
from ._window import Window

_UNINDEXED = (torch.uint16, torch.uint32, torch.uint64, *_checks.FLOAT8)  # torch cannot gather them
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SORTED = 256  # up to here the network of csrc/distributions/permutation.h would be too small


def _run(out: Tensor, key: Tensor, n: int, count: int, *_: object) -> None:
    if n <= _SORTED:
        ranks = out.new_empty((*out.shape[:-1], n), dtype=torch.int64)
        lowest = torch.full((), -(2**63), device="cpu")  # as both bounds, all of int64
        _native.draw("randint", ranks, key, [lowest, lowest])
        out.copy_(ranks.argsort(stable=True)[..., :count])
    else:
        index = torch.arange(count, device=out.device).expand(out.shape)
        if not _native.draw("permutation", out, key, [index], [float(n)], [1] * out.dim()):
            raise _checks.bad_value("randperm", "n", "be less than 2**45", n)


# The first `count` values of a permutation of n, for each key.
_permutation = Operator(
    "_permutation",
    "Tensor key, SymInt n, SymInt count, ScalarType dtype, Device device",
    check=lambda key, *_: _keys.as_key("randperm", "key", key),
    allocate=lambda key, _, count, dtype, device: torch.empty(
        (*key.shape[:-1], count), dtype=dtype, device=device
    ),
    run=_run,
)


def randperm(
    n: int,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """A permutation of 0 to n - 1; with batched keys, one for each."""
    _dtensor.refuse("randperm", window)
    n, dtype = _checks.as_count("randperm", "n", n), torch.int64 if dtype is None else dtype
    _checks.check_dtype("randperm", "dtype", dtype, (*_checks.INTEGER, *_checks.FLOATING))
    most = min(exact_range(dtype)[1] + 1, 2**45 - 1)
    if n > most:
        raise _checks.bad_value("randperm", "n", f"be at most {most} for {dtype}", n)
    device = _checks.as_device(
        "randperm", "device", torch.empty(0).device if device is None else device
    )
    rows = batch_of("randperm", generator, key)
    key = take_key("randperm", generator, key, rows, (*rows, n), device)
    return _permutation(key, n, n, dtype, device)


def _along(function: str, input: Tensor, dim: object, rows: Sequence[int]) -> tuple[Tensor, int]:
    """The input with the keys' batch as its leading dimensions, and where `dim` then is."""
    _checks.check_tensor(
        function, "input", input, (input.dtype,) if isinstance(input, Tensor) else ()
    )
    axis = _checks.as_dim(function, dim, input.dim())
    if axis < len(rows):  # then those cannot be its own, so every key picks from all of it
        return input.expand(*rows, *input.shape), axis + len(rows)
    return input, axis


def _take(input: Tensor, dim: int, index: Tensor) -> Tensor:
    if input.dtype in _UNINDEXED:
        return _take(input.view(_SIGNED[input.element_size()]), dim, index).view(input.dtype)
    if index.dim() == 1:
        return input.index_select(dim, index)
    shape = [*input.shape[:dim], index.shape[-1], *input.shape[dim + 1 :]]
    thin = [size if i < index.dim() - 1 or i == dim else 1 for i, size in enumerate(shape)]
    return input.gather(dim, index.reshape(thin).expand(shape))


def shuffle(
    input: Tensor,
    dim: int = 0,
    *,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """A copy of `input` with its slices along `dim` in a random order."""
    return _choose("shuffle", input, None, None, False, dim, generator, key, window)


def choice(
    input: Tensor,
    num_samples: int,
    *,
    weights: Tensor | None = None,
    replacement: bool = True,
    dim: int = 0,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """`num_samples` slices of `input` along `dim`, equally likely or in proportion to `weights`."""
    samples = _checks.as_count("choice", "num_samples", num_samples)
    _checks.check_flag("choice", "replacement", replacement)
    return _choose("choice", input, samples, weights, replacement, dim, generator, key, window)


def _choose(
    function: str,
    input: Tensor,
    samples: int | None,
    weights: Any,
    replacement: bool,
    dim: int,
    *source: Any,
) -> Tensor:
    generator, key, window = source
    _dtensor.refuse(function, window, input)
    batch = len(rows := batch_of(function, generator, key))
    input, dim = _along(function, input, dim, rows)
    rows, n, device = input.shape[:batch], input.shape[dim], input.device
    samples = n if samples is None else samples
    if not (replacement and n > 0) and samples > n:
        raise _checks.bad_value(
            function, "num_samples", f"be at most the {n} slices there are", samples
        )

    if weights is not None:
        _checks.check_rows(
            function, "weights", weights, (*_checks.FLOATING, torch.int64, torch.int32)
        )
        _checks.check_on(function, "weights", weights, device)
        if weights.shape[-1] != n:
            raise _checks.bad_value(function, "weights", f"be {n} for a row", weights.shape[-1])
        _checks.check_broadcasts(function, "weights", weights.shape, (*rows, n))
        check_weights(function, "weights", weights, 1 if replacement else samples)
        key = take_key(
            function, generator, key, rows, covered((*rows, n), samples, replacement), device
        )
        return _take(
            input, dim, choose_by_weight(weights.expand(*rows, n), key, samples, replacement)
        )

    key = take_key(function, generator, key, rows, (*rows, samples if replacement else n), device)
    if replacement:
        index = RANDINT.call(None, key, (*rows, samples), (0, max(n, 1)), torch.int64, device)
    else:
        index = _permutation(key, n, samples, torch.int64, device)
    return _take(input, dim, index)


def random_crop(
    input: Tensor,
    size: Size,
    *,
    generator: Source | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """A copy of a random block of `size` from the trailing dimensions. A key gives one offset."""
    function = "random_crop"
    _dtensor.refuse(function, window, input)
    _checks.check_tensor(
        function, "input", input, (input.dtype,) if isinstance(input, Tensor) else ()
    )
    crop, batch = _checks.as_shape(function, "size", size), len(batch_of(function, generator, key))
    kept = input.dim() - len(crop)
    if kept < batch or any([n > input.shape[kept + i] for i, n in enumerate(crop)]):
        needs = f"fit in the trailing dimensions of {tuple(input.shape[batch:])}"
        raise _checks.bad_value(function, "size", needs, crop)
    rows, device = input.shape[:batch], input.device
    key = take_key(function, generator, key, rows, (*rows, len(crop)), device)

    spans = [input.shape[kept + i] - n + 1 for i, n in enumerate(crop)]
    offsets = [
        RANDINT.call(
            None,
            key,
            (*rows, 1),
            (0, span),
            torch.int64,
            device,
            ((*rows, len(crop)), (*[0] * batch, i)),
        )
        for i, span in enumerate(spans)
    ]
    if not batch and all([offset.is_cpu and _memory.is_concrete(offset) for offset in offsets]):
        block = [slice(at := int(offset), at + n) for offset, n in zip(offsets, crop, strict=True)]
        return input[tuple([slice(None)] * kept + block)].clone(
            memory_format=torch.contiguous_format
        )

    index = []
    for dim, length in enumerate((*input.shape[:kept], *crop)):
        steps = torch.arange(length, device=device).reshape(length, *[1] * (input.dim() - dim - 1))
        if dim >= kept:
            steps = steps + offsets[dim - kept].reshape([*rows, *[1] * (input.dim() - batch)])
        index.append(steps)
    return input[tuple(index)]


define_composite(
    "randperm",
    "Tensor key, SymInt n, ScalarType? dtype=None, Device? device=None",
    lambda key, n, dtype=None, device=None: randperm(
        n, dtype=dtype, device=device or key.device, key=key
    ),
)
define_composite(
    "shuffle",
    "Tensor input, Tensor key, int dim=0",
    lambda input, key, dim=0: shuffle(input, dim, key=key),
)
define_composite(
    "choice",
    "Tensor input, Tensor key, SymInt num_samples, Tensor? weights=None, bool replacement=True, "
    "int dim=0",
    lambda input, key, samples, weights=None, replacement=True, dim=0: choice(
        input, samples, weights=weights, replacement=replacement, dim=dim, key=key
    ),
)
define_composite(
    "random_crop",
    "Tensor input, Tensor key, SymInt[] size",
    lambda input, key, size: random_crop(input, size, key=key),
)
