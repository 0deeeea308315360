"""Choosing classes by their logits or weights."""

from __future__ import annotations

import torch
from torch import Tensor

from .._arguments.docstrings import ON_ROWS, TOKENS, documented
from .._arguments.dtypes import FLOATING
from .._arguments.memory import check_writable
from .._arguments.numbers import as_count, check_flag
from .._arguments.tensors import check_out, check_rows, store
from .._arguments.window import Window
from .._elementwise.dtensor import refuse_blocks
from .._operators.library import define_composite
from .._operators.through_cpu import whole_on_cpu
from .._sources.source import AnyGenerator, Generators
from .choosing import check_logits, check_weights, choose, choose_directly
from .filtering import Setting, filtered, for_rows
from .gpu_rows import LOGITS, WEIGHTS, WITHOUT_REPLACEMENT


def kept_logits(
    function: str,
    logits: Tensor,
    temperature: float | Tensor,
    top_k: int | Tensor | None,
    top_p: Setting,
    min_p: Setting,
) -> tuple[Tensor, Tensor]:
    """The logits after the filters, and the temperatures, which broadcast to (*rows, 1)."""
    refuse_blocks(function, None, logits, temperature, top_k, top_p, min_p)
    temperatures = for_rows(function, "temperature", temperature, logits)
    if not (top_k is None and top_p is None and min_p is None):
        logits = filtered(function, logits, temperatures, top_k, top_p, min_p)
    return logits, temperatures


def choose_by_logits(
    function: str,
    logits: Tensor,
    temperatures: Tensor,
    samples: int | None,
    generator: AnyGenerator,
    key: Tensor | None,
) -> Tensor:
    """Classes of shape (*rows, samples) or `rows`, for logits whose values are not yet checked."""
    chosen = choose_directly(LOGITS, (logits, temperatures), samples, generator, key, None)
    if chosen is not None:
        return chosen
    check_logits(function, logits)
    return choose(function, LOGITS, logits, temperatures, samples, generator, key)


@documented(TOKENS, ON_ROWS)
@whole_on_cpu("logits")
def categorical(
    logits: Tensor,
    num_samples: int | None = None,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: Setting = None,
    min_p: Setting = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Draws classes, with replacement, from `softmax(logits / temperature)`.

    With `top_k`, `top_p` or `min_p`, it draws from the classes that `filter_logits` keeps.

    Args:
        logits: A tensor of shape `(*rows, classes)`. A class of logit -inf is never chosen.
        num_samples: How many classes to draw from each row.

    Returns:
        The classes as int64, of shape `(*rows, num_samples)`, or `(*rows,)` if that is not given.

    Example:
        >>> tr.categorical(torch.zeros(3, 50_000), key=tr.key([7, 8, 7]))
        tensor([5117, 1981, 5117])
    """
    if top_k is None and top_p is None and min_p is None and not isinstance(temperature, Tensor):
        chosen = choose_directly(LOGITS, (logits, temperature), num_samples, generator, key, window)
        if chosen is not None:
            return chosen
    function, settings = "categorical", (temperature, top_k, top_p, min_p)
    refuse_blocks(function, window)
    check_rows(function, "logits", logits, FLOATING)
    samples = None if num_samples is None else as_count(function, "num_samples", num_samples)
    kept, temperatures = kept_logits(function, logits, *settings)
    return choose_by_logits(function, kept, temperatures, samples, generator, key)


@documented(ON_ROWS)
@whole_on_cpu("input")
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    out: Tensor | None = None,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Draws classes in proportion to their weights, as `torch.multinomial` does.

    Args:
        input: The weights, of shape `(*rows, classes)`. They need not sum to 1.
        num_samples: How many classes to draw from each row.
        replacement: Whether a class may be drawn more than once.

    Returns:
        The classes as int64, of shape `(*rows, num_samples)`.

    Example:
        >>> tr.multinomial(torch.tensor([1.0, 0.0, 2.0, 7.0]), 2, key=tr.key(1))
        tensor([3, 0])
    """
    function = "multinomial"
    check_flag(function, "replacement", replacement)
    mode = WEIGHTS if replacement else WITHOUT_REPLACEMENT
    samples = as_count(function, "num_samples", num_samples)
    if out is not None:
        check_rows(function, "input", input, FLOATING)
        check_out(function, out, (*input.shape[:-1], samples), torch.int64, input.device)
        check_writable(function, out)
    chosen = None
    if isinstance(input, Tensor) and input.is_floating_point():
        chosen = choose_directly(mode, (input,), samples, generator, key, window)
    if chosen is None:
        refuse_blocks(function, window, input)
        check_rows(function, "input", input, FLOATING)
        check_weights(function, "input", input, 1 if replacement else samples)
        chosen = choose(function, mode, input, None, samples, generator, key)
    return store(out, chosen)


_FIRST = "Tensor logits, Tensor key, "
define_composite(
    "categorical.tensor", _FIRST + "SymInt? num_samples, Tensor temperature", categorical
)
define_composite(
    "categorical", _FIRST + "SymInt? num_samples=None, float temperature=1.0", categorical
)
define_composite(
    "multinomial",
    "Tensor input, Tensor key, SymInt num_samples, bool replacement=False",
    multinomial,
)
