"""A softmax that gives the same bits everywhere, which torch's does not."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments.dtypes import FLOATING
from .._kernels.native import Sampler
from .._operators.launch import launch
from .._operators.operator import Operator
from .._types import Args
from . import gpu_rows

_SOFTMAX = Sampler("softmax", FLOATING, [torch.float64])


def _run(out: Tensor, input: Tensor, tau: float, dtype: torch.dtype, positive: bool) -> None:
    if out.numel() == 0 or out.is_meta:
        return
    if out.is_cpu:
        launch(_SOFTMAX, out, (0, 0), (input, tau))  # any key will do: it draws nothing
    else:
        gpu_rows.softmax(out, input, tau)
    if positive:  # as the support of csrc/distributions/beta.h
        limits = torch.finfo(dtype)
        least = 2.0**-24 if dtype is torch.float16 else limits.smallest_normal
        out.clamp_(least, 1 - limits.eps / 2)


def _derivative(_: int, v: Tensor, __: object, saved: Sequence[Tensor], others: Args) -> Tensor:
    tau = others[0]
    y = softmax(saved[0], tau, torch.float64, False)
    return y * (v - (v * y).sum(-1, keepdim=True)) / tau


# softmax(input / tau) over the last dimension of a float64 tensor. With `positive`, the results
# are kept inside (0, 1).
softmax: Operator = Operator(
    "_softmax",
    "Tensor input, float tau, ScalarType dtype, bool positive",
    allocate=lambda input, _, dtype, __: input.new_empty(input.shape, dtype=dtype),
    run=_run,
    derivative=_derivative,
    saves=True,
)
