"""The keywords that torch's factory functions take, besides dtype, device and out."""

import sys
from collections.abc import Collection, Mapping
from typing import TypedDict

import torch

from .dtypes import COMPLEX, FLOATING, as_dtype
from .errors import bad_type
from .numbers import check_flag

if sys.version_info >= (3, 11):
    from typing import Unpack as Unpack
else:  # torch brings this
    from typing_extensions import Unpack as Unpack


class Options(TypedDict, total=False):
    layout: torch.layout | None
    requires_grad: bool | None
    pin_memory: bool | None


class LikeOptions(Options, total=False):
    memory_format: torch.memory_format | None


_NAMES = tuple(Options.__annotations__)


def refuse_keywords(function: str, names: Collection[str]) -> None:
    if len(names) > 0:
        raise TypeError(f"torchrand.{function} takes no keyword {', '.join(names)}")


def read_options(
    function: str, options: Mapping[str, object], dtype: torch.dtype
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
