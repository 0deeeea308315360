"""Words the error for a number that a sampler refuses. csrc/core/constraints.h has the rules."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._kernels.native import Sampler, entry
from .dtypes import exact_range
from .errors import bad_value
from .numbers import as_number

# read(function, name, value) checks an argument, and returns it as a plain number or dtype.
Reader = Callable[[str, str, object], Any]


def check_parameters(
    function: str,
    sampler: Sampler,
    dtype: torch.dtype,
    parameters: Sequence[float | None],
    names: Sequence[str],
    given: Sequence[object],
) -> None:
    """Raises if the sampler refuses the parameters. The error shows them as the user gave them.

    None is a value that is not known, such as a tensor's. Each other one is then judged alone.
    Compiled code leaves all this to the operator, so that a symbolic number needs no guard.
    """
    if is_dynamo_compiling():
        return
    numbers = [1 if x is None else x for x in parameters]  # by itself, 1 is always valid
    fault = entry.find_fault(sampler, dtype, tuple(numbers))
    if fault is not None and not (None in parameters and re.search(r"{\d}", fault[1])):
        (index, needs), (least, greatest) = fault, exact_range(dtype)
        shown = [f"{name}={value}" for name, value in zip(names, given, strict=True)]
        needs = needs.format(*shown, dtype=dtype, least=least, end=greatest + 1)
        raise bad_value(function, names[index], needs, given[index])


def _first_parameter(sampler: Sampler, *others: float) -> Callable[..., float]:
    def read(function: str, name: str, value: object, dtype: torch.dtype = torch.float64) -> float:
        number = as_number(function, name, value)
        check_parameters(function, sampler, dtype, (number, *others), (name,), (value,))
        return number

    return read


# For arguments that reach a sampler only later, or in another form.
as_probability = _first_parameter(Sampler("bernoulli", ()))
as_finite = _first_parameter(Sampler("normal", ()), 1.0)
as_scale = _first_parameter(Sampler("gaussian_noise", ()), 0.0)


def requiring(needs: str, holds: Callable[[float], bool]) -> Reader:
    """For a rule that no sampler states. `needs` completes the sentence "p must ..."."""

    def read(function: str, name: str, value: object) -> float:
        number = as_number(function, name, value)
        if not is_dynamo_compiling() and not holds(number):
            raise bad_value(function, name, needs, value)
        return number

    return read
