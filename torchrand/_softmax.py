"""A softmax that gives the same bits everywhere, which torch's does not."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _checks, _native
from ._operator import Operator


def ticket_scale(count: int) -> float:
    """The largest power of two by which `count` numbers up to 1 can be scaled and summed in int64.

    A sum of integers does not depend on its order.
    """
    return 2.0 ** (62 - (count - 1).bit_length())


def _run(out: Tensor, input: Tensor, tau: float, dtype: torch.dtype, positive: bool) -> None:
    if out.numel() == 0:
        return
    # By a tensor on the device: on CUDA torch would multiply by a number's reciprocal.
    shares = _native.exp_((input - input.amax(-1, keepdim=True)).div_(input.new_full((), tau)))
    shares *= ticket_scale(input.shape[-1])
    total = shares.round().long().sum(-1, keepdim=True)
    out.copy_(shares.div_(total).to(torch.promote_types(dtype, torch.float32)))
    if positive:  # as gamma_support in csrc/distributions/gamma.h
        out.clamp_(min=2.0**-24 if dtype is torch.float16 else torch.finfo(dtype).smallest_normal)


def _partial(_: str, v: Tensor, arguments: dict[str, Any]) -> Tensor:
    y = softmax(arguments["input"], arguments["tau"], torch.float64, False)
    return y * (v - (v * y).sum(-1, keepdim=True)) / arguments["tau"]


# softmax(input / tau) over the last dimension of a float64 tensor.
softmax: Operator = Operator(
    "_softmax",
    "Tensor input, float tau, ScalarType dtype, bool positive",
    check=lambda input, *_: _checks.check_tensor("_softmax", "input", input, (torch.float64,)),
    allocate=lambda input, _, dtype, __: torch.empty_like(input, dtype=dtype),
    run=_run,
    partial=_partial,
    saves=["input"],
)
