"""Falling back to stock PyTorch for a call, and telling the user."""

import threading

import torch
from torch import Tensor

from .._arguments.errors import SourceMismatch, Unavailable
from .._arguments.tensors import has_kernels
from .._arguments.warning import warn_once
from .._record.listening import list_stock
from .._types import Function

# What an adapter raises for a call that is stock's to make, or to refuse.
REFUSALS = TypeError, ValueError, Unavailable
IN_KERNEL = "they are inside its kernel"


class _Thread(threading.local):
    is_leaving = False  # whether it is inside a call that was left to stock


thread = _Thread()


def call_stock(stock: Function, /, *args: object, **kwargs: object) -> object:
    """Calls stock, and keeps `enable` from serving any draw that the call makes inside."""
    if torch.compiler.is_dynamo_compiling():
        return stock(*args, **kwargs)
    before, thread.is_leaving = thread.is_leaving, True
    try:
        return stock(*args, **kwargs)
    finally:
        thread.is_leaving = before


def reason_for(refusal: Exception) -> str:
    if isinstance(refusal, SourceMismatch):  # which is no fault of the stock call's
        raise refusal
    return (
        "torchrand refuses its arguments" if torch.compiler.is_dynamo_compiling() else str(refusal)
    )


def warn_of_device(device: torch.device) -> None:
    message = f"torchrand leaves the draws of {device.type} tensors to stock PyTorch: "
    warn_once(device.type, message + "it has no kernels for them, as torchrand.info() shows", False)


def _first_tensor(result: object) -> Tensor | None:
    first = result[0] if isinstance(result, tuple) else result
    return first if isinstance(first, Tensor) else None


def list_as_left(name: str, reason: str, result: object) -> None:
    """Tells any record of a draw that stock has made, unless that was a step of another."""
    first = _first_tensor(result)
    if first is not None and not torch.compiler.is_dynamo_compiling() and not thread.is_leaving:
        list_stock(name, first, reason)


def leave(name: str, reason: str, stock: Function, /, *args: object, **kwargs: object) -> object:
    """Has stock make a draw, and warns of it. A call that is bad raises stock's own error."""
    result = call_stock(stock, *args, **kwargs)
    list_as_left(name, reason, result)
    first = _first_tensor(result)
    if first is not None and not has_kernels(first.device):
        warn_of_device(first.device)
    elif first is not None and first.numel() > 0:
        warn_once(name, f"torchrand leaves the draws of {name} to stock PyTorch: {reason}")
    return result
