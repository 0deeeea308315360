"""Falling back to stock PyTorch for a call, and telling the user."""

import torch
from torch import Tensor

from .. import _settings
from .._arguments.devices import has_kernels, kernels_device
from .._arguments.errors import SourceMismatch, Unavailable
from .._arguments.warning import warn_once
from .._sources.overrides import in_stock_block, marking_stock, marks
from .._types import Args, Function, Kwargs

# What an adapter raises for a call that is stock's to make, or to refuse.
REFUSALS = TypeError, ValueError, Unavailable
# Reasons for which a call is stock's. A record shows them.
IN_STOCK = "it is inside torchrand.stock"
IN_KERNEL = "they are inside its kernel"
NO_VALUES = "it draws nothing"
NOT_CONVERTED = "it is not converted"


def call_stock(reason: str, stock: Function, /, *args: object, **kwargs: object) -> object:
    """Calls stock, and keeps any draw that the call makes inside from being served."""
    if torch.compiler.is_dynamo_compiling():
        return stock(*args, **kwargs)
    with marking_stock(marks.reason or reason):
        return stock(*args, **kwargs)


def why_stocks(names_generator: bool) -> str:
    """Why stock's kernel is making a draw, for a record."""
    if in_stock_block():
        return marks.reason or IN_STOCK
    if names_generator:
        return "it names a generator"
    return (
        "it is not a dropout" if _settings.current and _settings.current.drop_in else NOT_CONVERTED
    )


def reason_for(refusal: Exception) -> str:
    if isinstance(refusal, SourceMismatch):  # which is no fault of the stock call's
        raise refusal
    return (
        "torchrand refuses its arguments" if torch.compiler.is_dynamo_compiling() else str(refusal)
    )


def warn_of_device(device: torch.device) -> None:
    message = f"torchrand leaves the draws of {device.type} tensors to stock PyTorch: "
    warn_once(device.type, message + "it has no kernels for them, as torchrand.info() shows", False)


def fall_back(
    name: str, reason: str, stock: Function, args: Args, kwargs: Kwargs, warns: bool = True
) -> object:
    """Has stock make a draw that torchrand cannot. A call that is bad raises stock's own error.

    Unless `warns`, the user hears only of an NVIDIA GPU that has no kernels.
    """
    result = call_stock(reason, stock, *args, **kwargs)
    first = result[0] if isinstance(result, tuple) else result
    if isinstance(first, Tensor) and not has_kernels(kernels_device(first.device)):
        warn_of_device(first.device)
    elif warns and isinstance(first, Tensor) and first.numel() > 0:
        warn_once(name, f"torchrand leaves the draws of {name} to stock PyTorch: {reason}")
    return result
