"""Draws on a jagged tensor, which are the draws on its `values()`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from .._arguments.errors import bad_type, bad_value
from .._arguments.memory import is_recorded, objection_to_write
from .._operators.derivatives import Recorded
from .._sources.source import Source
from .._torch import private
from .local import LocalDraw


def is_jagged(value: object) -> TypeGuard[Tensor]:
    return type(value) is not Tensor and isinstance(value, Tensor) and value.layout is torch.jagged


def first_jagged(values: Sequence[object]) -> Tensor | None:
    for value in values:
        if is_jagged(value):
            return value
    return None


def values_of(
    function: str, name: str, operand: Any, like: Any, target: Tensor | None = None
) -> Any:
    """An operand of a draw on the jagged tensor `like`, as an operand of the draw on its values."""
    if not isinstance(operand, Tensor):
        return operand
    ragged = private.ragged_dim(like)
    if is_jagged(operand):
        if operand.dim() != like.dim() or operand.shape[ragged] != like.shape[ragged]:
            needs = f"have the same offsets as the jagged {tuple(like.shape)}"
            raise bad_value(function, name, needs, f"shape {tuple(operand.shape)}")
        # Autograd keeps the tensor that values are taken from, so that must not be the one written.
        return (
            operand.clone() if operand is target and is_recorded([operand]) else operand
        ).values()
    missing = like.dim() - operand.dim()
    if missing < 0 or any(
        [dim >= missing and operand.shape[dim - missing] != 1 for dim in (0, ragged)]
    ):
        needs = f"be jagged, or the same along the batch and ragged axes of {tuple(like.shape)}"
        raise bad_value(function, name, needs, f"shape {tuple(operand.shape)}")
    return operand if missing else operand[0]


def as_jagged(values: Tensor, like: Any) -> Tensor:
    return torch.nested.nested_tensor_from_jagged(
        values,
        like.offsets(),
        like.lengths(),
        jagged_dim=private.ragged_dim(like),
        **private.known_lengths(like),
    )


def _check_recorded_write(function: str, target: Tensor) -> None:
    objection = objection_to_write(target, True) if not torch.compiler.is_compiling() else None
    if is_jagged(private.base_of(target)) and private.base_of(target) is not target:
        objection = "autograd cannot follow a change to a jagged tensor's view: clone it first"
    if objection is not None:
        raise RuntimeError(f"torchrand.{function}: {objection}")


def draw_jagged(
    source: Source,
    jagged: Tensor,
    operands: Mapping[str, object],
    target: Tensor | None,
    draw: LocalDraw,
) -> Tensor:
    """Draws on the values. `jagged` is the first of the target and the operands that is jagged."""
    function, keywords = source.function, source.keywords()
    own = tuple([values_of(function, name, x, jagged, target) for name, x in operands.items()])
    if target is None:
        values = draw(own, keywords, None, None)
        return jagged if own and values is own[0] else as_jagged(values, jagged)
    if not is_jagged(target):
        raise bad_type(function, "the tensor that is written", "jagged too", target)
    if not is_recorded([target, *operands.values()]):
        draw(own, keywords, target.values(), None)
        return target
    _check_recorded_write(function, target)
    values = draw(own, keywords, None, target.values().shape)
    with torch.no_grad():
        target.values().copy_(values)
    # This records the copy, which torch's own copy_ cannot do for a jagged tensor.
    call = lambda i, v, *_: v if i else None, (), ()
    return Recorded.apply(target, as_jagged(values, target), (target, False, call))
