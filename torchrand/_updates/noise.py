"""Seeded noise on a whole model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.dtypes import FLOATING, REAL
from .._arguments.errors import bad_type, bad_value
from .._arguments.numbers import as_number
from .._arguments.tensors import check_tensor
from .._elementwise.dtensor import is_dtensor
from .._kernels import cuda
from .._record.listening import is_listening, listed
from .._sources.keys import as_key, fold_in
from . import lists
from .operator import are_direct, define_update

_FUNCTION = "add_noise_"


def _check(tensors: list[Tensor], base: list[Tensor] | None) -> None:
    lists.check_lists(_FUNCTION, {"tensors": tensors, "base": base or tensors}, FLOATING)


def _check_terms(tensors: list[Tensor], scales: Tensor, key: Tensor) -> None:
    check_tensor(_FUNCTION, "scale", scales, REAL)
    if key.dim() > 2 or scales.shape not in ((), key.shape[:-1]):
        needs = "be a number, or one for each of keys of shape (m, 2)"
        raise bad_value(_FUNCTION, "scale", needs, f"{tuple(scales.shape)} for {tuple(key.shape)}")
    if scales.is_cpu and scales.numel():  # looking at a GPU's would cost a synchronisation
        largest = scales.abs().max().item()
        is_narrow = largest <= torch.finfo(torch.float32).max
        if not (is_narrow or (largest < math.inf and all(x.itemsize == 8 for x in tensors))):
            raise bad_value(_FUNCTION, "scale", "be finite in the sum's precision", largest)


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
    key = key.reshape(-1, 2)
    scales = scales.detach().resolve_neg().to(torch.float64).expand(len(key)).contiguous()
    calls: list[Any] = []
    written: list[Tensor] = []
    for device, pick in lists.by_device(tensors).items():
        places = torch.tensor(pick([*range(len(tensors))]), device=key.device)
        keys, own = (
            cuda.moved(_FUNCTION, x, device) for x in (fold_in(key, places[:, None]), scales)
        )
        pair = pick(tensors), pick(base or tensors)
        calls.append(("add_noise", pair, windows and pick(windows), (keys, own, stochastic)))
        written += pair[0]
    if len(written) < len(tensors):  # the entry does not see meta tensors
        _check(tensors, base)
    lists.run(_FUNCTION, calls, written, lambda: _check(tensors, base))
    for _, (own_tensors, _), own_windows, (keys, *_) in calls if is_listening() else ():
        for i, x in enumerate(own_tensors):
            whole, start = own_windows[i] if own_windows else (x.shape, [0] * x.dim())
            rows = len(key)
            listed(_FUNCTION, x, keys[i], (rows, *x.shape), None, (rows, *whole), (0, *start))


_add_noise = define_update(
    "add_noise_",
    "Tensor(a!)[] tensors, Tensor key, Tensor scales, Tensor[]? base=None, bool stochastic=False, "
    + lists.WINDOWS,
    _kernel,
)


def _as_list(name: str, tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, Tensor | Iterable):
        raise bad_type(_FUNCTION, name, "a tensor or an iterable of them", tensors)
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _as_scales(scale: float | Sequence[float] | Tensor) -> Tensor:
    if isinstance(scale, Tensor):
        return scale.full_tensor() if is_dtensor(scale) else scale
    if not isinstance(scale, float | int | str) and isinstance(scale, Iterable):
        numbers = [as_number(_FUNCTION, "scale", each) for each in scale]
        return torch.tensor(numbers, dtype=torch.float64, device="cpu")
    return torch.tensor(as_number(_FUNCTION, "scale", scale), dtype=torch.float64, device="cpu")


def add_noise_(
    tensors: Tensor | Iterable[Tensor],
    scale: float | Sequence[float] | Tensor,
    *,
    key: Tensor,
    base: Tensor | Iterable[Tensor] | None = None,
    rounding: str = "nearest",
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
            spacing.

    Returns:
        Nothing.

    Example:
        >>> weights = [torch.zeros(3), torch.zeros(2, 2)]
        >>> tr.add_noise_(weights, 0.5, key=tr.key(1))
        >>> torch.equal(weights[1], 0.5 * tr.randn(2, 2, key=tr.fold_in(tr.key(1), 1)))
        True
    """
    if rounding not in ("nearest", "stochastic"):
        raise bad_value(_FUNCTION, "rounding", 'be "nearest" or "stochastic"', repr(rounding))
    key, scales, tensors = (
        as_key(_FUNCTION, "key", key),
        _as_scales(scale),
        _as_list("tensors", tensors),
    )
    bases = tensors if base is None else _as_list("base", base)
    if len(bases) != len(tensors):
        raise bad_value(_FUNCTION, "base", f"have {len(tensors)} tensors too", len(bases))
    if len({id(x) for x in tensors}) != len(tensors):
        raise ValueError(f"torchrand.{_FUNCTION}: a tensor is listed twice")
    stochastic = rounding == "stochastic"
    if are_direct(tensors, bases, (key, scales)):
        return _kernel(tensors, key, scales, bases, stochastic)
    with torch.no_grad():
        _check(tensors, bases)
        (own, bases), *windows = lists.local_parts(_FUNCTION, {"tensors": tensors, "base": bases})
        _add_noise(own, key, scales, None if base is None else bases, stochastic, *windows)
    lists.note_sharded_writes(tensors)
