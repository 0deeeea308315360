"""Adapters from the signatures of stock PyTorch's random calls to torchrand's functions.

An adapter takes the arguments of a stock call that torch has parsed, and the generator to draw
from. It returns None if the call draws nothing. It raises TypeError or ValueError, having changed
nothing, if torchrand cannot make the draw or stock would refuse it. In each of these cases,
stock's own function is called instead.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .. import init
from .._arguments.constraints import as_probability
from .._arguments.dtypes import exact_range
from .._arguments.errors import SourceMismatch
from .._arguments.memory import is_parameter, is_recorded
from .._arguments.shapes import Size
from .._elementwise.fill_operators import Param
from .._functions import categorical, continuous, discrete, gumbel_softmax, permutations
from .._functions.choosing import can_look
from .._functions.dropout import dropout
from .._functions.integers import RANDINT
from .._sources.source import Generators, parse_source
from .._torch import private
from .._types import Function
from .arguments import argument
from .fallback import NO_VALUES, call_stock


def as_stock_requires(holds: object) -> None:
    """Hands the call to stock, for its own error, where torchrand would have accepted it."""
    if not holds:
        raise ValueError("torchrand expected stock to refuse its arguments")


def _check_written(tensor: Tensor) -> None:
    """Unlike torchrand, stock fills a Parameter only without grad."""
    if tensor.requires_grad and torch.is_grad_enabled():
        as_stock_requires(not is_parameter(tensor))


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None and out.shape != result.shape:
        out.resize_(result.shape)
    return result if out is None else out.copy_(result)


def _check_out(out: Tensor | None, dtype: torch.dtype | None, *inputs: object) -> None:
    if out is not None:
        tensors = [x for x in (out, *inputs) if isinstance(x, Tensor)]
        as_stock_requires(dtype in (None, out.dtype))
        as_stock_requires(all([x.device == out.device for x in tensors]))
        as_stock_requires(not is_recorded(tensors))


# Fills in place.


def filling(ours: Function, stock_refuses: tuple[int, str, float] | None = None) -> Function:
    """Tensor.normal_ and its kin. Stock may refuse a number at one place, name and value."""

    def adapter(tensor: Tensor, *numbers: object, **named: object) -> Tensor:
        _check_written(tensor)
        if stock_refuses is not None:
            place, name, value = stock_refuses
            as_stock_requires(argument(numbers, named, place, name) != value)
        return ours(tensor, *numbers, **named)

    return adapter


def bernoulli_(tensor: Tensor, p: float | Tensor = 0.5, *, generator: Generators | None) -> Tensor:
    _check_written(tensor)
    if isinstance(p, Tensor):
        as_stock_requires(p.is_floating_point())
        p = p if p.requires_grad else p.detach()  # stock ignores its tangent
    return discrete.bernoulli_(tensor, p, generator=generator)


def random_(
    tensor: Tensor, *bounds: int | None, generator: Generators | None, **named: int | None
) -> Tensor:
    given = [named["from"]] if "from" in named else []
    given += [*bounds, named["to"]] if "to" in named else bounds
    low, high = [0, *(given or [None])][-2:]
    _check_written(tensor)
    high = exact_range(tensor.dtype)[1] + 1 if high is None else high
    return RANDINT.fill((low or 0, high), tensor, generator, None, None)


# New tensors.


def factory(ours: Function) -> Function:
    """torch.rand and its kin."""

    def adapter(*args: Any, **kwargs: Any) -> Tensor:
        _check_out(kwargs.get("out"), None)
        return ours(*args, **kwargs)

    return adapter


def normal(
    mean: Param,
    std: Param = 1.0,
    size: Size | None = None,
    *,
    out: Tensor | None = None,
    **rest: Any,
) -> Tensor:
    _check_out(out, None, mean, std)
    if size is not None:
        if isinstance(mean, Tensor) or isinstance(std, Tensor):
            mean, std = float(mean), float(std)
        return continuous.normal(mean, std, size, out=out, **rest)
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    mean, std = [x.detach() if isinstance(x, Tensor) else x for x in (mean, std)]
    if isinstance(mean, Tensor) and mean.is_complex():  # torchrand's parameters are real
        zeros = torch.zeros_like(mean.real)
        result = continuous.normal(zeros, std, dtype=mean.dtype, **rest).add_(mean)
    else:
        result = continuous.normal(mean, std, dtype=tensors[0].dtype, **rest)
    if out is not None:
        return torch.mul(result, 1, out=out)  # which, like stock, warns if it resizes
    for tensor in tensors:  # stock's derivative is zero, not reparameterised
        if tensor.requires_grad or private.in_forward_mode():
            result = result + (tensor * 0).to(result.dtype)
    return result


def bernoulli(
    input: Tensor,
    p: float | Tensor | None = None,
    *,
    out: Tensor | None = None,
    generator: Generators | None,
) -> Tensor:
    as_stock_requires(p is not None or input.is_floating_point())
    _check_out(out, None, input)
    return _into(out, discrete.bernoulli(input, p=p, generator=generator))


def of_floats(ours: Function) -> Function:
    """torch.poisson and its kin, which take only a floating tensor."""

    def adapter(input: Tensor, *, generator: Generators | None) -> Tensor:
        as_stock_requires(input.is_floating_point())
        return ours(input, generator=generator)

    return adapter


def binomial(count: Tensor, prob: Tensor, *, generator: Generators | None) -> Tensor:
    as_stock_requires(count.is_floating_point() and count.dtype is prob.dtype)
    return discrete.binomial(count, prob, generator=generator)


def _with_enough_weights(weights: Tensor, picks: int) -> Tensor:
    """Stock goes on to classes of weight 0 when the others run out, and beam search relies on that.

    On a GPU or in compiled code such a row cannot be seen and left to stock. So its zeros become
    the least positive number. Other rows stay as they are, and give the same classes.
    """
    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    limits, count = torch.finfo(weights.dtype), (weights != 0).sum(-1, keepdim=True)
    is_raised = (weights == 0) & (count > 0) & (count < picks)
    return weights.masked_fill(is_raised, limits.smallest_normal * limits.eps)


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    out: Tensor | None = None,
    generator: Generators | None,
) -> Tensor:
    as_stock_requires(input.dim() <= 2 and num_samples != 0)
    _check_out(out, torch.int64)
    if not replacement and num_samples > 1 and input.is_floating_point() and not can_look(input):
        input = _with_enough_weights(input.detach(), num_samples)
    return _into(out, categorical.multinomial(input, num_samples, replacement, generator=generator))


def randperm(
    n: int, *, out: Tensor | None = None, generator: Generators | None, **rest: Any
) -> Tensor:
    if isinstance(generator, (list, tuple)):
        raise SourceMismatch("torchrand: torch.randperm has no rows for a list of generators")
    if out is not None:
        _check_out(out, rest.get("dtype"))
        rest = {**rest, "dtype": out.dtype, "device": out.device}
    return _into(out, permutations.randperm(n, generator=generator, **rest))


def relaxed_choice(
    logits: Tensor,
    tau: float | Tensor = 1,
    hard: bool = False,
    eps: float = 1e-10,
    dim: int = -1,
    *,
    generator: Generators | None,
) -> Tensor:
    """F.gumbel_softmax."""
    if not logits.is_cpu:  # where autocast may have stock's softmax give float32
        logits = logits.to(torch.softmax(logits.new_empty(0), 0).dtype)
    if eps != 1e-10:  # for stock's warning
        call_stock(NO_VALUES, torch.nn.functional.gumbel_softmax, torch.empty(0), eps=eps)
    return gumbel_softmax.gumbel_softmax(logits, tau, hard, dim=dim, generator=generator)


# Layers.


def _is_stocks(input: Tensor, p: float) -> bool:
    """Whether stock, which draws nothing at these rates, accepts a call that ours would refuse."""
    if p == 1:
        return private.transforming() and private.vmap_forbids_randomness()
    return p == 0 and not input.is_floating_point()


def dropping(ours: Function, inplace: bool = False, channels: bool = False) -> Function:
    """torch.dropout and its kin."""

    def adapter(
        input: Tensor, p: float, train: bool, *, generator: Generators | None
    ) -> Tensor | None:
        if not train:
            return input if 0 <= p <= 1 else None
        if _is_stocks(input, p):
            return None
        mask = None
        if channels:
            as_stock_requires(input.dim() >= 2 or p == 0 or p == 1)
            mask = [*input.shape[:2], *[1] * (input.dim() - 2)]
        return ours(input, p, True, inplace, mask_shape=mask, generator=generator)

    return adapter


def functional_dropout(ours: Function, stock: Function, by_default: bool) -> Function:
    """F.dropout and its kin. Those of channels check, and warn of, the number of dimensions."""
    has_ranks = ours.__name__.endswith("d")

    def adapter(
        input: Tensor,
        p: float = 0.5,
        training: bool = by_default,
        inplace: bool = False,
        **source: object,
    ) -> Tensor | None:
        if not training or _is_stocks(input, p):
            return None
        result = ours(input, p, True, inplace, **source)
        if has_ranks:
            stock(input, p, False, inplace and p == 0)
        return result

    return adapter


def native_dropout(
    input: Tensor, p: float, train: bool | None, *, generator: Generators | None
) -> tuple[Tensor, Tensor] | None:
    """Dropout that returns its mask too."""
    if train is False:
        return None
    as_stock_requires(input.is_floating_point())
    as_probability("native_dropout", "p", p)
    source = parse_source("native_dropout", generator, None)
    source.refuse_samples("it returns its mask, so use dropout")
    dropped = torch.empty_like(input, dtype=torch.bool)
    key = source.take_key(input.shape, input.shape, input.device)
    result = dropout(input, p, key=key) if p else input.clone()
    return result, discrete.bernoulli_(dropped, p, key=key).logical_not_()


def _slopes(input: Tensor, lower: float, upper: float, generator: Generators | None) -> Tensor:
    slopes = continuous.uniform_(torch.empty_like(input), lower, upper, generator=generator)
    return slopes.masked_fill(input > 0, 1)


def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
    *,
    generator: Generators | None,
) -> Tensor | None:
    if not training:
        return None
    if inplace:
        _check_written(input)
    slopes = _slopes(input, lower, upper, generator)
    return input.mul_(slopes) if inplace else (input * slopes).contiguous()


def rrelu_with_noise(inplace: bool) -> Function:
    """The kernel behind rrelu, which also writes the slopes that stock's backward reads."""

    def adapter(
        input: Tensor,
        noise: Tensor,
        lower: float = 1 / 8,
        upper: float = 1 / 3,
        training: bool = False,
        *,
        out: Tensor | None = None,
        generator: Generators | None,
    ) -> Tensor | None:
        if not training:
            return None
        as_stock_requires(noise.shape == input.shape)
        slopes = _slopes(input, lower, upper, generator)
        noise.copy_(slopes)
        return input.mul_(slopes) if inplace else _into(out, (input * slopes).contiguous())

    return adapter


def pooling(stock: Function, dims: int) -> Function:
    def adapter(
        input: Tensor,
        *args: object,
        generator: Generators | None,
        _random_samples: Tensor | None = None,
        **kwargs: object,
    ) -> object:
        if _random_samples is None:
            as_stock_requires(input.dim() in (dims + 1, dims + 2))
            shape = math.prod(input.shape[: -dims - 1]), input.shape[-dims - 1], dims
            _random_samples = continuous.uniform_(input.new_empty(shape), generator=generator)
        return stock(input, *args, _random_samples=_random_samples, **kwargs)

    return adapter


def kaiming_uniform_(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    init.kaiming_uniform_(tensor, *args, **kwargs)
    return tensor if tensor.numel() else None  # stock warns of an empty one
