"""Choosing classes from rows of logits or weights: the operator, and the checks of a row."""

import math

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments.devices import draws_through_cpu
from .._arguments.dtypes import FLOATING
from .._arguments.errors import bad_value
from .._arguments.memory import check_allocates, is_concrete
from .._arguments.window import Window
from .._kernels.native import Sampler, entry
from .._operators.launch import Key, Refused, launch
from .._operators.operator import Operator
from .._operators.through_cpu import on_cpu
from .._record.listening import listed
from .._sources.layouts import refusal
from .._sources.sample_keys import SampleKeys
from .._sources.source import AnyGenerator, parse_source
from .._torch.compiler import is_known
from . import gpu_rows
from .gpu_rows import BAD_ROW, LOGITS, WEIGHTS, WITHOUT_REPLACEMENT
from .integers import RANDINT

WEIGHT_DTYPES = (*FLOATING, torch.int64, torch.int32)
_SAMPLERS = {
    LOGITS: Sampler("choose_by_logits", [torch.int64], FLOATING),
    WEIGHTS: Sampler("choose_by_weights", [torch.int64], WEIGHT_DTYPES),
    WITHOUT_REPLACEMENT: Sampler("choose_without_replacement", [torch.int64], WEIGHT_DTYPES),
}


def _run(out: Tensor, input: Tensor, key: Key, temperature: Tensor, _: int, mode: int) -> None:
    if out.numel() == 0 or out.is_meta:
        return
    try:
        if out.is_cpu or draws_through_cpu(out.device):
            launch(_SAMPLERS[mode], out, key, (input, temperature) if mode == LOGITS else (input,))
        else:
            gpu_rows.choose(out, input, key, temperature, mode)
    except Refused:
        raise RuntimeError(BAD_ROW) from None


def _positions(input: Tensor, samples: int, mode: int) -> tuple[int, ...]:
    """A row has a position for each class, unless it has one for each of several samples."""
    is_each = mode != WITHOUT_REPLACEMENT and samples != 1
    return *input.shape[:-1], samples if is_each else input.shape[-1]


_choose = Operator(
    "_choose",
    "Tensor input, Tensor key, Tensor temperature, SymInt samples, int mode",
    allocate=lambda input, _, __, samples, ___: input.new_empty(
        (*input.shape[:-1], samples), dtype=torch.int64
    ),
    run=_run,
    covers=lambda input, _, __, samples, mode: _positions(input, samples, mode),
)


def choose_directly(
    mode: int,
    operands: tuple[Tensor | float, ...],
    samples: int | None,
    generator: AnyGenerator,
    key: Tensor | None,
    window: Window | None,
) -> Tensor | None:
    """Offers an unchecked call to the entry. With no `samples`, the result has no axis for them."""
    if is_dynamo_compiling():
        return None
    size = () if samples is None else (samples,)
    return entry.draw_rows(
        _SAMPLERS[mode], size, torch.int64, None, operands, window, generator, key
    )


def choose(
    function: str,
    mode: int,
    input: Tensor,
    temperature: Tensor | None,
    samples: int | None,
    generator: AnyGenerator,
    key: Tensor | None,
) -> Tensor:
    """Takes the key and calls the operator, for arguments that have been checked.

    With `samples` of None it chooses once, and the result has no axis for that.
    """
    count, rows = 1 if samples is None else samples, input.shape[:-1]
    check_allocates((*rows, count), torch.int64, input.device)
    if temperature is None:
        temperature = torch.ones((), dtype=torch.float64, device="cpu")
    source = parse_source(function, generator, key)
    positions, batch = _positions(input, count, mode), source.samples
    if batch is None:
        key = source.take_key(rows, positions, input.device)
    elif not rows and (samples is None or (samples == 1 and batch.layout.shared)):
        key = batch.place(function, (), input.device).key
    elif not rows and (mode != WITHOUT_REPLACEMENT or samples == 1):
        # The choices are the batch axis, as for a diffusion model's timesteps.
        return choose(function, mode, input.expand(count, -1), temperature, None, batch, None)
    else:
        key = _keys_of_rows(function, batch, input)
    chosen = _choose(input.detach(), key, temperature, count, mode)
    return listed(function, chosen.squeeze(-1) if samples is None else chosen, key, positions)


def _keys_of_rows(function: str, batch: SampleKeys, input: Tensor) -> Tensor:
    """Inside `per_sample`, a row's key is itself a draw of its sample's."""
    rows = input.shape[:-1]
    if not rows or batch.layout.dim in (-1, len(rows)):
        raise refusal(function, f"the shape {tuple(input.shape)} has no rows along the batch axis")
    placed = batch.place(function, (*rows, 1), input.device)
    size, bounds = (*placed.shape[:-1], 2), (-(2**63), -(2**63))  # all of int64
    halves = RANDINT.call(None, placed.key, size, bounds, torch.int64, input.device, placed.window)
    return placed.restore(halves) & -8


def can_look(tensor: Tensor) -> bool:
    """Whether its values can be read, with no synchronisation."""
    return tensor.is_cpu and is_concrete(tensor) and tensor.numel() > 0


def _check_every_row(function: str, name: str, needs: str, values: Tensor, good: Tensor) -> None:
    if not good.all():
        row = tuple((~good).nonzero()[0].tolist())
        where = f" in row {row}" if row else ""
        raise bad_value(function, name, needs, f"{values[row].item()}{where}")


def _lie_between(low: float, values: Tensor, high: float) -> bool:
    """A quick test of all the values. Only if it fails is the row at fault looked for."""
    least, most = torch.aminmax(values)
    return low < least.item() and most.item() < high


def check_logits(function: str, logits: Tensor, dim: int = -1) -> None:
    if can_look(logits) and not _lie_between(-math.inf, logits.detach(), math.inf):
        top = logits.detach().amax(dim)
        _check_every_row(
            function, "logits", "have a finite maximum in every row", top, top.isfinite()
        )


def check_weights(function: str, name: str, weights: Tensor, needed: int) -> None:
    """Checks that CPU weights can give `needed` different classes."""
    if is_known(needed > weights.shape[-1]):
        needs = f"be at most {weights.shape[-1]} without replacement"
        raise bad_value(function, "num_samples", needs, needed)
    if not can_look(weights := on_cpu(weights)):
        return
    weights = weights.detach()
    if _lie_between(0, weights, math.inf):
        return
    lows = weights.amin(-1)
    _check_every_row(function, name, "not be negative or NaN", lows, lows >= 0)
    if not _lie_between(0, tops := weights.amax(-1), math.inf):
        good = tops.isfinite() & (tops > 0)
        _check_every_row(function, name, "have a finite, positive maximum", tops, good)
    if needed > 1:
        count = weights.count_nonzero(-1)
        _check_every_row(function, name, f"have {needed} weights above 0", count, count >= needed)
