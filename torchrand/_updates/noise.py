"""Seeded noise on a whole model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments.devices import kernels_device
from .._arguments.dtypes import FLOATING, REAL
from .._arguments.errors import bad_type, bad_value
from .._arguments.limits import as_list
from .._arguments.numbers import as_number
from .._arguments.tensors import check_tensor
from .._elementwise.dtensor import is_dtensor
from .._kernels import cuda
from .._operators.through_cpu import on_cpu
from .._record.listening import is_listening
from .._sources.keys import as_key, fold_in
from . import lists
from .operator import are_direct, define_update

_FUNCTION = "add_noise_"
_HALF = torch.float16, torch.bfloat16


class _Settings(NamedTuple):
    keys: Tensor  # of shape (tensors, scales, 2)
    scales: Tensor
    is_stochastic: bool


def _check(tensors: list[Tensor], base: list[Tensor] | None) -> None:
    lists.check_lists(_FUNCTION, {"tensors": tensors, "base": base or tensors}, FLOATING)


def _check_terms(tensors: list[Tensor], scales: Tensor, key: Tensor) -> None:
    check_tensor(_FUNCTION, "scale", scales, REAL)
    if key.dim() > 2 or scales.shape not in ((), key.shape[:-1]):
        needs = "be a number, or one for each of keys of shape (m, 2)"
        raise bad_value(_FUNCTION, "scale", needs, f"{tuple(scales.shape)} for {tuple(key.shape)}")
    if scales.is_cpu and scales.numel():  # looking at a GPU's would cost a synchronisation
        _check_size(tensors, scales.abs().max().item())


def _check_size(tensors: list[Tensor], scale: float) -> None:
    is_narrow = abs(scale) <= torch.finfo(torch.float32).max
    if not (is_narrow or (abs(scale) < math.inf and all(x.itemsize == 8 for x in tensors))):
        raise bad_value(_FUNCTION, "scale", "be finite in the sum's precision", scale)


def _kernel(
    tensors: list[Tensor],
    key: Tensor,
    scales: Tensor,
    base: list[Tensor] | None = None,
    stochastic: bool = False,
    window_shapes: list[int] | None = None,
    window_starts: list[int] | None = None,
) -> None:
    key = as_key(_FUNCTION, "key", key)
    _check_terms(tensors, scales, key)
    if base and len(base) != len(tensors):
        _check(tensors, base)
    windows = lists.windows_of(_FUNCTION, tensors, window_shapes, window_starts)
    key, scales = on_cpu(key).reshape(-1, 2), on_cpu(scales)
    # A copy, since the scales may be elements of a tensor that is about to change.
    scales = scales.detach().resolve_neg().to(torch.float64, copy=True)
    scales = scales.expand(len(key)).contiguous()
    every_key = fold_in(key, torch.arange(len(tensors), device=key.device)[:, None])
    calls: list[Any] = []
    written: list[Tensor] = []
    for device, pick in lists.by_device(tensors).items():
        pair = pick(tensors), pick(base or tensors)
        is_all = len(pair[0]) == len(tensors)  # an index from the host would wait for a GPU
        keys = every_key if is_all else torch.stack(pick(list(every_key)))
        keys, own = (cuda.moved(_FUNCTION, x, kernels_device(device)) for x in (keys, scales))
        calls.append(
            ("add_noise", pair, windows and pick(windows), _Settings(keys, own, stochastic))
        )
        written += pair[0]
    if len(written) < len(tensors):  # the entry does not see meta tensors
        _check(tensors, base)

    def check() -> list[Tensor]:
        _check(tensors, base)
        return lists.apart_from(tensors, base or tensors)

    lists.run(_FUNCTION, calls, written, check)
    for _, (own_tensors, _), own_windows, settings in calls if is_listening() else ():
        for i, x in enumerate(own_tensors):
            lists.list_draw(_FUNCTION, x, settings.keys[i], own_windows and own_windows[i])


_add_noise = define_update(
    "add_noise_",
    "Tensor(a!)[] tensors, Tensor key, Tensor scales, Tensor[]? base=None, bool stochastic=False, "
    + lists.WINDOWS,
    _kernel,
    _FUNCTION,
)


def _as_scales(scale: Any, tensors: list[Tensor], device: torch.device) -> Tensor:
    if isinstance(scale, Tensor):
        return scale.full_tensor() if is_dtensor(scale) else scale
    if isinstance(scale, lists.UNORDERED):
        raise bad_type(_FUNCTION, "scale", "a number, or a sequence or tensor of them", scale)
    is_single = isinstance(scale, float | int | str) or not isinstance(scale, Iterable)
    is_single = is_single or getattr(scale, "shape", None) == ()
    given = [scale] if is_single else as_list(_FUNCTION, "scale", scale)
    numbers = [as_number(_FUNCTION, "scale", each) for each in given]
    if not (numbers and cuda.is_capturing(device)):
        return torch.tensor(numbers[0] if is_single else numbers, dtype=torch.float64, device="cpu")
    for number in numbers:  # which a captured graph holds as constants, and cannot copy
        _check_size([x for x in tensors if isinstance(x, Tensor)], number)
    filled = [torch.full((), number, dtype=torch.float64, device=device) for number in numbers]
    return filled[0] if is_single else torch.stack(filled)


def _is_stochastic(rounding: str | None, tensors: list[Tensor], bases: list[Tensor]) -> bool:
    if rounding not in (None, "nearest", "stochastic"):
        raise bad_value(_FUNCTION, "rounding", 'be "nearest" or "stochastic"', repr(rounding))
    pairs = zip(tensors, bases, strict=True) if rounding is None else ()
    if any([x is base and getattr(x, "dtype", None) in _HALF for x, base in pairs]):
        raise ValueError(
            f"torchrand.{_FUNCTION}: in half precision, rounding to nearest loses small updates. "
            'Pass rounding="stochastic" to keep them on average, or rounding="nearest", or a base'
        )
    return rounding == "stochastic"


def add_noise_(
    tensors: Tensor | Iterable[Tensor],
    scale: float | Sequence[float] | Tensor,
    *,
    key: Tensor,
    base: Tensor | Iterable[Tensor] | None = None,
    rounding: str | None = None,
) -> None:
    """Adds seeded Gaussian noise to every tensor of a model, in place and with no temporary.

    Tensor `i` gains `scale * randn(shape, key=fold_in(key, i))`. With several keys it gains each
    term in turn, in one pass over its memory. The noise and the sum are float32, or float64 for
    float64, and the result is rounded once. Autograd ignores the write, as in `torch.nn.init`.

    Args:
        tensors: A tensor or an iterable of them, such as `model.parameters()`. They may differ in
            shape, floating dtype, layout and device. Of a DTensor, each rank draws its own block.
        scale: A number of either sign, or one for each key.
        key: A key, or keys of shape `(m, 2)`.
        base: Tensors that match these. Tensor `i` then becomes `base[i]` plus the noise, so that a
            perturbation can be undone exactly, which subtracting cannot do.
        rounding: "nearest", or "stochastic" to keep changes that are smaller than half precision's
            spacing. It must be named for half precision with no `base`, and is else "nearest".

    Returns:
        Nothing.

    Example:
        >>> weights = [torch.zeros(3), torch.zeros(2, 2)]
        >>> tr.add_noise_(weights, 0.5, key=tr.key(1))
        >>> torch.equal(weights[1], 0.5 * tr.randn(2, 2, key=tr.fold_in(tr.key(1), 1)))
        True
    """
    key, tensors = as_key(_FUNCTION, "key", key), lists.as_tensors(_FUNCTION, "tensors", tensors)
    scales = _as_scales(scale, tensors, key.device)
    bases = tensors if base is None else lists.as_tensors(_FUNCTION, "base", base)
    if len(bases) != len(tensors):
        raise bad_value(_FUNCTION, "base", f"have {len(tensors)} tensors too", len(bases))
    lists.check_own(_FUNCTION, tensors)
    stochastic = _is_stochastic(rounding, tensors, bases)
    if are_direct(tensors, bases, (key, scales)):
        return _kernel(tensors, key, scales, bases, stochastic)
    with torch.no_grad():
        _check(tensors, bases)
        (own, bases), *windows = lists.local_parts(_FUNCTION, {"tensors": tensors, "base": bases})
        with lists.sharded_writes(tensors, own):
            _add_noise(own, key, scales, None if base is None else bases, stochastic, *windows)
