"""Top-k, top-p and min-p: the classes that a row of logits keeps."""

from __future__ import annotations

import torch
from torch import Tensor

from .._arguments.constraints import as_probability, as_scale
from .._arguments.docstrings import TOKENS, documented
from .._arguments.dtypes import FLOATING, INTEGER, REAL
from .._arguments.errors import bad_value
from .._arguments.numbers import as_integer
from .._arguments.shapes import check_broadcasts
from .._arguments.tensors import check_rows, check_tensor
from .._elementwise.dtensor import refuse_blocks
from .._kernels import cuda
from .._kernels.native import Sampler
from .._operators.launch import launch
from .._operators.library import define_composite
from .._operators.operator import Operator
from .._operators.through_cpu import on_cpu, whole_on_cpu
from .._torch import private
from .choosing import can_look, check_logits

Setting = float | Tensor | None

# Each setting, with the value at which it does nothing.
OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_MOST_CLASSES = 2**53  # which float64 holds exactly. Any larger top_k is off too.
_SAMPLER = Sampler("filter", FLOATING, FLOATING)


def _run(out: Tensor, logits: Tensor, *settings: Tensor) -> None:
    key = (0, 0) if out.is_cpu else logits.new_empty(2, dtype=torch.int64)  # it draws nothing
    launch(_SAMPLER, out, key, (logits, *settings))


def _check(_: Tensor, *settings: Tensor) -> None:
    for name, value in zip(OFF, settings, strict=True):
        check_setting("filter_logits", name, value.long() if name == "top_k" else value)


# The settings broadcast to (*rows, 1).
_filter = Operator(
    "_filter",
    "Tensor logits, " + ", ".join(f"Tensor {name}" for name in OFF),
    allocate=lambda logits, *_: logits.new_empty(logits.shape),
    run=_run,
    check=_check,
)


def _check_number(function: str, name: str, value: object) -> float:
    if name == "top_k":
        count = as_integer(function, name, value)
        if count < -1:
            raise bad_value(function, name, "be -1 or more", count)
        return float(min(max(count, 0), _MOST_CLASSES))
    read = as_scale if name == "temperature" else as_probability
    return read(function, name, value, torch.float32)


def check_setting(function: str, name: str, value: Setting) -> float | Tensor:
    """Returns a float or a tensor. Values on a GPU are left to the kernels."""
    if not isinstance(value, Tensor):
        is_off = value is None and name != "temperature"
        return _check_number(function, name, OFF[name] if is_off else value)
    check_tensor(function, name, value, INTEGER if name == "top_k" else REAL)
    value = on_cpu(value)
    for extreme in torch.aminmax(value.detach().double()) if can_look(value) else ():
        _check_number(function, name, int(extreme) if name == "top_k" else extreme.item())
    if name == "top_k":
        counts = value.double().clamp(max=_MOST_CLASSES)
        return counts.masked_fill(counts == -1, 0)
    return value.detach()


def for_rows(function: str, name: str, value: Setting, logits: Tensor) -> Tensor:
    """A checked setting, as a float64 tensor that broadcasts to (*rows, 1)."""
    value = check_setting(function, name, value)
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=torch.float64, device="cpu")
    if value.dim() == logits.dim() and value.shape[-1] == 1:
        value = value.squeeze(-1)
    check_broadcasts(function, name, value.shape, logits.shape[:-1])
    return cuda.moved(function, value.double(), logits.device).unsqueeze(-1)


def filtered(function: str, logits: Tensor, temperature: Tensor, *filters: Setting) -> Tensor:
    """Applies the filters to checked logits and temperatures. The result has no gradient."""
    names = list(OFF)[1:]
    settings = [for_rows(function, name, filters[i], logits) for i, name in enumerate(names)]
    return _filter(logits.detach(), temperature, *settings)


@documented(TOKENS)
@whole_on_cpu("logits")
def filter_logits(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = None,
    top_p: Setting = None,
    min_p: Setting = None,
) -> Tensor:
    """Masks the classes that `categorical` leaves out under these settings.

    Equal logits are kept or dropped together, and the highest is always kept.

    The settings apply in Hugging Face's order, which is that of the arguments. Hugging Face breaks
    ties by position instead. So here `top_k=1` draws among tied logits, and the greedy setting is
    `temperature=0`. In compiled code, pass a setting that varies as a tensor.

    Args:
        logits: A tensor of shape `(*rows, classes)`.

    Returns:
        The logits, unscaled, with -inf outside the kept set. Gradients reach the kept ones.

    Example:
        >>> tr.filter_logits(torch.tensor([1.0, 3.0, 0.0, 2.0]), top_p=0.8)
        tensor([-inf, 3., -inf, 2.])
    """
    function = "filter_logits"
    refuse_blocks(function, None, logits, temperature, top_k, top_p, min_p)
    check_rows(function, "logits", logits, FLOATING)
    temperatures = for_rows(function, "temperature", temperature, logits)
    check_logits(function, logits)
    result = filtered(function, logits, temperatures, top_k, top_p, min_p)
    if logits.requires_grad or private.in_forward_mode() or private.transforming():
        return torch.where(result.isneginf(), -torch.inf, logits)
    return result


define_composite(
    "filter_logits",
    "Tensor logits, float temperature=1.0, SymInt top_k=0, float top_p=1.0, float min_p=0.0",
    filter_logits,
)
define_composite(
    "filter_logits.tensor",
    "Tensor logits, Tensor temperature, Tensor? top_k=None, Tensor? top_p=None, Tensor? min_p=None",
    filter_logits,
)
