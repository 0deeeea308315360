"""Permutations, and picking slices of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments.devices import Device, as_device, draws_through_cpu
from .._arguments.docstrings import ON_ROWS, documented
from .._arguments.dtypes import FLOAT8, FLOATING, INTEGER, REAL, as_dtype, exact_range
from .._arguments.errors import bad_value
from .._arguments.memory import check_allocates, check_writable, is_recorded
from .._arguments.numbers import as_count, check_flag
from .._arguments.options import Options, Unpack, read_options
from .._arguments.shapes import as_dim, check_broadcasts
from .._arguments.tensors import check_on, check_out, check_rows, check_tensor, store
from .._arguments.window import Window
from .._elementwise.dtensor import refuse_blocks
from .._kernels.native import Sampler, entry
from .._operators.launch import Key, launch
from .._operators.library import define_composite
from .._operators.operator import Operator
from .._record.listening import listed, listed_as
from .._sources.overrides import generator_without_rows
from .._sources.sample_keys import samples_of
from .._sources.source import AnyGenerator, Generators, Source, parse_source
from .._torch.compiler import is_known
from . import gpu_rows
from .choosing import WEIGHT_DTYPES, check_weights, choose, choose_directly
from .gpu_rows import WEIGHTS, WITHOUT_REPLACEMENT
from .integers import RANDINT
from .slices import take_slices

LONGEST = 2**45 - 1
_INDEX_DTYPES = (*INTEGER, *FLOATING)
PERMUTE = Sampler("permute", _INDEX_DTYPES)
_PICK = Sampler("pick", (*REAL, *FLOAT8), (*REAL, *FLOAT8))


def fill_permutation(out: Tensor, key: Key, n: int, *_: object) -> None:
    if out.is_cpu or draws_through_cpu(out.device):
        launch(PERMUTE, out, key, (n,))
    elif not out.is_meta:
        gpu_rows.permute(out, key, n)


# The first `count` values of a permutation of n, for each key.
_permutation = Operator(
    "_permutation",
    "Tensor key, SymInt n, SymInt count, ScalarType dtype, Device device",
    allocate=lambda key, _, count, dtype, device: torch.empty(
        (*key.shape[:-1], count), dtype=dtype, device=device
    ),
    run=fill_permutation,
    covers=lambda key, n, *_: (*key.shape[:-1], n),
)


def _permute(
    function: str,
    n: int,
    count: int,
    dtype: torch.dtype,
    device: Device | None,
    generator: AnyGenerator,
    key: Tensor | None,
    window: Window | None = None,
) -> Tensor:
    """The first `count` values of a permutation of n for each key, from unchecked arguments."""
    if not is_dynamo_compiling():
        result = entry.draw_rows(PERMUTE, (count,), dtype, device, (n,), window, generator, key)
        if result is not None:
            return result
    refuse_blocks(function, window)
    n, count = as_count(function, "n", n), as_count(function, "n", count)
    dtype = as_dtype(function, "dtype", dtype, _INDEX_DTYPES)
    most = min(exact_range(dtype)[1] + 1, LONGEST)
    if is_known(n > most):
        raise bad_value(function, "n", f"be at most {most} for {dtype}", n)
    device = as_device(function, "device", torch.empty(0).device if device is None else device)
    source = parse_source(function, generator, key)
    rows = source.batch()
    check_allocates((*rows, count), dtype, device)
    key = source.take_key(rows, (*rows, n), device)
    return listed(function, _permutation(key, n, count, dtype, device), key, (*rows, n))


@documented(ON_ROWS)
def randperm(
    n: int,
    *,
    dtype: torch.dtype | None = None,
    device: Device | None = None,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws a permutation of 0 to n - 1, as `torch.randperm` does.

    Args:
        n: Its length, which is below 2**45.

    Returns:
        The permutation, as int64 by default. A batch of keys gives one for each.

    Example:
        >>> tr.randperm(5, key=tr.key(1))
        tensor([2, 4, 3, 0, 1])
    """
    function = "randperm"
    if generator is None and key is None and samples_of() is None:
        generator = generator_without_rows(function)
    if dtype is None:
        dtype = out.dtype if isinstance(out, Tensor) else torch.int64
    if out is None and not options:
        return _permute(function, n, n, dtype, device, generator, key, window)
    dtype = as_dtype(function, "dtype", dtype, _INDEX_DTYPES)
    requires_grad, pin_memory = read_options(function, options, dtype)
    shape = *parse_source(function, generator, key).batch(), as_count(function, "n", n)
    if out is None and pin_memory:
        out = torch.empty(shape, dtype=dtype, device=device, pin_memory=True)
    if out is not None:
        check_out(function, out, shape, dtype, device)
        check_writable(function, out, (), is_recorded([out]))
        device = out.device
    out = store(out, _permute(function, n, n, dtype, device, generator, key, window))
    return out.requires_grad_() if requires_grad else out


@documented(ON_ROWS)
def shuffle(
    input: Tensor,
    dim: int = 0,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Puts the slices of a tensor in a random order, which is that of `randperm`.

    Batched keys serve the input's leading dimensions. If `dim` is one of those, every key shuffles
    the whole input, and the result gains the batch dimensions. So it is in `choice`.

    Args:
        input: A tensor of any dtype.
        dim: The dimension along which it is sliced.

    Returns:
        A shuffled copy.

    Example:
        >>> tr.shuffle(torch.arange(10, 15), key=tr.key(1))
        tensor([12, 14, 13, 10, 11])
    """
    return _pick("shuffle", input, None, None, False, dim, generator, key, window)


@documented(ON_ROWS)
def choice(
    input: Tensor,
    num_samples: int,
    *,
    weights: Tensor | None = None,
    replacement: bool = True,
    dim: int = 0,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Picks slices of a tensor at random.

    Args:
        input: A tensor of any dtype.
        num_samples: How many slices to pick.
        weights: A weight for each slice. By default all are equally likely.
        replacement: Whether a slice may be picked more than once.
        dim: The dimension along which the input is sliced.

    Returns:
        A copy of the slices, of which there are `num_samples` along `dim`.

    Example:
        >>> tr.choice(torch.arange(10, 15), 3, replacement=False, key=tr.key(1))
        tensor([12, 14, 13])
    """
    samples = as_count("choice", "num_samples", num_samples)
    check_flag("choice", "replacement", replacement)
    return _pick("choice", input, samples, weights, replacement, dim, generator, key, window)


def _pick(
    function: str,
    input: Tensor,
    samples: int | None,
    weights: Tensor | None,
    replacement: bool,
    dim: int,
    generator: AnyGenerator,
    key: Tensor | None,
    window: Window | None,
) -> Tensor:
    if weights is None and not is_dynamo_compiling():
        size, operands = () if samples is None else (samples,), (input, dim, int(replacement))
        result = entry.draw_rows(_PICK, size, None, None, operands, window, generator, key)
        if result is not None:
            return result
    # On a GPU, and wherever autograd or a tracer must follow, torch's own indexing makes the copy.
    refuse_blocks(function, window, input)
    check_tensor(function, "input", input)
    source = parse_source(function, generator, key)
    dim, rows = as_dim(function, dim, input.dim()), source.batch()
    if rows:
        if dim < len(rows):  # then those are not the input's own, so each key picks from all of it
            input, dim = input.expand(*rows, *input.shape), dim + len(rows)
        rows = input.shape[: len(rows)]
        source.check_rows(rows)
    n, device = input.shape[dim], input.device
    samples = n if samples is None else samples
    if (not replacement or is_known(n == 0)) and is_known(samples > n):
        raise bad_value(function, "num_samples", f"be at most the {n} slices there are", samples)

    check_allocates((input.numel() // max(n, 1), samples), input.dtype, device)

    shape = *input.shape[:dim], samples, *input.shape[dim + 1 :]
    with listed_as(shape=shape, dtype=input.dtype):
        index = _indices(source, rows, n, samples, weights, replacement, device)
    return take_slices(input, dim, index)


def _indices(
    source: Source,
    rows: Sequence[int],
    n: int,
    samples: int,
    weights: Tensor | None,
    replacement: bool,
    device: torch.device,
) -> Tensor:
    """Which of n slices each row picks."""
    function, generator, key = source.function, source.generator, source.key
    if weights is not None:
        check_rows(function, "weights", weights, WEIGHT_DTYPES)
        check_on(function, "weights", weights, device)
        if weights.shape[-1] != n:
            raise bad_value(function, "weights", f"be {n} for a row", weights.shape[-1])
        check_broadcasts(function, "weights", weights.shape, (*rows, n))
        mode, wide = WEIGHTS if replacement else WITHOUT_REPLACEMENT, weights.expand(*rows, n)
        index = choose_directly(mode, (wide,), samples, generator, key, None)
        if index is None:
            check_weights(function, "weights", weights, 1 if replacement else samples)
            index = choose(function, mode, wide, None, samples, generator, key)
        return index
    if replacement:
        bounds, shape = (0, max(n, 1)), (*rows, samples)
        return RANDINT.draw(bounds, shape, None, device, generator, key, None, function=function)
    return _permute(function, n, samples, torch.int64, device, generator, key)


define_composite(
    "randperm",
    "Tensor key, SymInt n, ScalarType? dtype=None, Device? device=None",
    lambda key, device=None, **rest: randperm(**rest, device=device or key.device, key=key),
)
define_composite("shuffle", "Tensor input, Tensor key, int dim=0", shuffle)
define_composite(
    "choice",
    "Tensor input, Tensor key, SymInt num_samples, Tensor? weights=None, bool replacement=True, "
    "int dim=0",
    choice,
)
