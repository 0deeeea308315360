"""Weighted sums of lists of tensors, which in half precision are rounded stochastically."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments.dtypes import FLOATING
from .._arguments.errors import bad_value
from .._record.listening import is_listening
from .._sources.keys import fold_in, key
from . import lists
from .operator import are_direct, define_update


class Settings(NamedTuple):
    """Each target becomes `x_weight * x + y_weight * y`, where `is_lerp` puts `y - x` for `y`.

    The coins of target `i` are from `fold_in(key(seed), places[i])`.
    """

    places: list[int]
    seed: int
    x_weight: float
    y_weight: float
    is_lerp: bool = False


def step_seed(seed: int, purpose: int, step: int) -> int:
    """The seed of one step. `purpose` is an offset that no user's key is likely to have."""
    return int(fold_in(key(seed, purpose, device="cpu"), step)[0])


def _check(function: str, named: dict[str, list[Tensor]]) -> None:
    lists.check_lists(function, named, FLOATING, {"ys": FLOATING})


def _run(
    function: str, named: dict[str, list[Tensor]], settings: Settings, windows: lists.Windows = None
) -> None:
    targets, xs, ys = named.values()
    calls: list[Any] = []
    for pick in lists.by_device(targets).values():
        own = settings._replace(places=pick(settings.places))
        calls.append(("blend", (pick(targets), pick(xs), pick(ys)), windows and pick(windows), own))

    def check() -> list[Tensor]:
        _check(function, named)
        return lists.apart_from(targets, xs) + lists.apart_from(targets, ys)

    lists.run(function, calls, [x for _, (own, *_), *_ in calls for x in own], check)
    for i, x in enumerate(targets) if is_listening() else ():
        if x.itemsize == 2:
            keys = fold_in(key(settings.seed, device="cpu"), settings.places[i : i + 1])
            lists.list_draw(function, x, keys, windows[i] if windows else None)


def _kernel(
    targets: list[Tensor],
    xs: list[Tensor],
    ys: list[Tensor],
    places: list[int],
    seed: int,
    x_weight: float,
    y_weight: float,
    is_lerp: bool,
    function: str,
    window_shapes: list[int] | None = None,
    window_starts: list[int] | None = None,
) -> None:
    named = {"targets": targets, "xs": xs, "ys": ys}
    _check(function, named)
    if len(places) != len(targets):
        raise bad_value(function, "places", f"have the {len(targets)} of targets", len(places))
    windows = lists.windows_of(function, targets, window_shapes, window_starts)
    _run(function, named, Settings(places, seed, x_weight, y_weight, is_lerp), windows)


_blend = define_update(
    "blend_",
    "Tensor(a!)[] targets, Tensor[] xs, Tensor[] ys, int[] places, int seed, float x_weight, "
    f"float y_weight, bool is_lerp, str function, {lists.WINDOWS}",
    _kernel,
    "blend_",
)


@torch.no_grad()
def blend(
    function: str, targets: list[Tensor], xs: list[Tensor], ys: list[Tensor], settings: Settings
) -> None:
    """Writes all the targets or none. A target may be its own `x` or `y`."""
    # An interpolation starts from the nearer end, so as to be exact there.
    if settings.is_lerp and settings.y_weight >= 0.5:
        xs, ys, settings = ys, xs, settings._replace(y_weight=1 - settings.y_weight)
    named = {"targets": targets, "xs": xs, "ys": ys}
    if are_direct(targets, xs, ys):
        return _run(function, named, settings)
    _check(function, named)
    local, *windows = lists.local_parts(function, named)
    with lists.sharded_writes(targets, local[0]):
        if are_direct(*local):  # the operator would check them all again
            own = dict(zip(named, local, strict=True))
            return _run(function, own, settings, lists.windows_of(function, local[0], *windows))
        _blend(*local, *settings, function, *windows)
