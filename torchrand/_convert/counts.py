"""How many elements a stock call draws on, found from its arguments.

Each count takes those of a call that torch has parsed, and gives 0 if the call draws nothing.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._types import Args, Kwargs

Count = Callable[..., int]


def argument(
    args: Args, kwargs: Mapping[str, object], place: int, name: str, default: object = None
) -> Any:
    """One that may be given by position or by name."""
    return args[place] if place < len(args) else kwargs.get(name, default)


def tensors_among(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]


def of_tensors(*args: object, **kwargs: object) -> int:
    """The elements to which its tensors broadcast. A factory has none, and counts as 1."""
    shapes = [x.shape for x in tensors_among(args, kwargs)]
    shapes = [shape[::-1] for shape in shapes if 0 not in shape] or shapes  # `out` may be empty
    return math.prod(map(max, itertools.zip_longest(*shapes, fillvalue=1)))


def of_multinomial(input: Tensor, num_samples: int, *_: object, **__: object) -> int:
    return max(input.numel(), math.prod(input.shape[:-1]) * num_samples)


def of_dropout(input: Tensor, p: float, train: bool) -> int:
    return input.numel() if train and p != 0 and p != 1 else 0


def of_functional_dropout(input: Tensor, p: float, training: bool, **_: object) -> int:
    return of_dropout(input, p, training)


def of_native_dropout(input: Tensor, p: float, train: bool | None) -> int:
    return of_dropout(input, p, train is not False)


def of_rrelu(
    input: Tensor,
    lower: float = 0,
    upper: float = 0,
    training: bool = False,
    *_: object,
    **__: object,
) -> int:
    return input.numel() if training else 0


def of_rrelu_with_noise(input: Tensor, noise: Tensor, *args: Any, **kwargs: Any) -> int:
    return of_rrelu(input, *args, **kwargs)


def of_pooling(
    input: Tensor, *_: object, _random_samples: Tensor | None = None, **__: object
) -> int:
    return input.numel() if _random_samples is None else 0


def of_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *_: object,
    **__: object,
) -> int:
    """The number of attention weights."""
    if dropout_p == 0:
        return 0
    if query.is_nested or key.is_nested or min(query.dim(), key.dim()) < 2:
        return query.numel()
    batch = max(math.prod(query.shape[:-2]), math.prod(key.shape[:-2]))
    return batch * query.shape[-2] * key.shape[-2]
