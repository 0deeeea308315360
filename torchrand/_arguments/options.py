"""The keywords that torch's factory functions take, besides dtype, device and out."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from .dtypes import COMPLEX, FLOATING, as_dtype
from .errors import bad_type
from .numbers import check_flag

_NAMES = "layout", "requires_grad", "pin_memory"


def refuse_keywords(function: str, names: Collection[str]) -> None:
    if len(names) > 0:
        raise TypeError(f"torchrand.{function} takes no keyword {', '.join(names)}")


def read_options(
    function: str, options: Mapping[str, Any], dtype: torch.dtype
) -> tuple[bool, bool]:
    """Checks the options for a result of this dtype. Returns requires_grad and pin_memory."""
    refuse_keywords(function, [name for name in options if name not in _NAMES])
    if options.get("layout") not in (None, torch.strided):
        raise bad_type(function, "layout", "torch.strided", options["layout"])
    for name in ("requires_grad", "pin_memory"):
        if options.get(name) is not None:
            check_flag(function, name, options[name])
    if options.get("requires_grad"):
        as_dtype(function, "a dtype that requires grad", dtype, (*FLOATING, *COMPLEX))
    return bool(options.get("requires_grad")), bool(options.get("pin_memory"))
