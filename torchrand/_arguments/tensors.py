"""Checks of the arguments that are tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._kernels.native import entry
from .._torch import private
from .._torch.compiler import is_known
from .devices import Device, as_device
from .dtypes import as_dtype
from .errors import bad_type, bad_value
from .limits import MOST_CLASSES, check_count
from .memory import check_storage

PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])


def check_tensor(
    function: str, name: str, tensor: object, dtypes: Sequence[torch.dtype] | None = None
) -> None:
    """Checks that it is dense, not on a GPU that lacks its kernels, and of one of `dtypes`."""
    if not isinstance(tensor, Tensor):
        raise bad_type(function, name, "a tensor", tensor)
    has_dtype = dtypes is None or tensor.dtype in dtypes
    if has_dtype and not is_dynamo_compiling() and entry.can_read(tensor):
        return
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise bad_type(function, name, "dense, not sparse or nested", tensor.layout)
    if dtypes is not None and not has_dtype:
        as_dtype(function, f"the dtype of {name}", tensor.dtype, dtypes)
    if not tensor.is_cpu:
        as_device(function, f"the device of {name}", tensor.device)
    if not torch.compiler.is_compiling():
        memory = private.innermost(tensor)
        if not private.is_special(memory):
            check_storage(function, name, memory)


def check_rows(function: str, name: str, tensor: Any, dtypes: Sequence[torch.dtype]) -> Tensor:
    """Checks that a tensor has a last dimension, with something in it."""
    check_tensor(function, name, tensor, dtypes)
    if tensor.dim() == 0 or is_known(tensor.shape[-1] == 0):
        raise bad_value(
            function, name, "have a last dimension that is not empty", tuple(tensor.shape)
        )
    if is_known(tensor.shape[-1] > MOST_CLASSES):
        check_count(function, f"a row of {name}", tensor.shape[-1], MOST_CLASSES)
    return tensor


def check_out(
    function: str, out: Tensor, shape: Sequence[int], dtype: torch.dtype, device: Device | None
) -> None:
    """Checks that `out` can take a result. An empty one may have any shape: see `store`."""
    check_tensor(function, "out", out, (dtype,))
    if out.shape != tuple(shape) and out.numel() != 0:
        raise bad_value(function, "out", f"have shape {tuple(shape)}", tuple(out.shape))
    if out.shape != tuple(shape) and out.requires_grad:
        raise bad_value(function, "out", "not require grad if it is resized", tuple(out.shape))
    if device is not None:
        check_on(function, "out", out, as_device(function, "device", device))


def check_on(function: str, name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device.type != device.type or device.index not in (None, tensor.device.index):
        raise bad_value(function, name, f"be on {device}", tensor.device)


def store(out: Tensor | None, result: Tensor) -> Tensor:
    """Puts a new result into a checked `out`, if there is one."""
    if out is None:
        return result
    # An empty one gets new storage. With resize_, a view could grow into another tensor.
    return out.copy_(result) if out.shape == result.shape else out.set_(result)  # type: ignore[call-overload]
