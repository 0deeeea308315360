"""What torch's attention takes, and how that becomes the operands of a Problem."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.constraints import as_probability
from .._arguments.dtypes import FLOATING
from .._arguments.errors import bad_value
from .._arguments.limits import MOST_ATTENDED
from .._arguments.numbers import as_number, check_flag
from .._arguments.shapes import Shape, broadcast, check_broadcasts
from .._arguments.tensors import check_on, check_tensor
from .._torch.compiler import is_known
from .._torch.private import at_trace_time

FUNCTION = "scaled_dot_product_attention"
MOST_SCALE = torch.finfo(torch.float32).max


class BadArgument(ValueError, RuntimeError):
    """torchrand raises the first of these for a bad value, and torch's attention the second."""


@at_trace_time  # torch 2.11 cannot trace the question
def has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which stock's kernel would be given this tensor."""
    device, dtype = "cpu" if tensor.is_cpu else tensor.device.type, tensor.dtype
    if not (has_autocast(device) and torch.is_autocast_enabled(device)):
        return dtype
    is_cast = dtype.is_floating_point and dtype is not torch.float64
    return torch.get_autocast_dtype(device) if is_cast else dtype


def with_overflows(mask: Tensor) -> Tensor:
    """The mask, but infinite where autocast's rounding would make it so for stock's kernel."""
    if autocast_dtype(mask) is mask.dtype:
        return mask
    rounded = mask.detach().to(autocast_dtype(mask))
    return torch.where(rounded.isinf(), rounded, mask)


def check(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, is_causal: bool, gqa: bool
) -> Shape:
    """Checks all that stock does, and returns the shape of the weights."""
    named = {"q": q, "k": k, "v": v}
    for name, x in (named if mask is None else {**named, "attn_mask": mask}).items():
        check_tensor(FUNCTION, name, x)
    check_flag(FUNCTION, "is_causal", is_causal)
    check_flag(FUNCTION, "enable_gqa", gqa)
    try:
        as_probability(FUNCTION, "dropout_p", p)
        shape = _weights_shape(named, gqa)
        if mask is not None:
            _check_mask(mask, q, shape, is_causal)
    except ValueError as error:
        raise BadArgument(*error.args) from None
    return shape


def _weights_shape(named: dict[str, Tensor], gqa: bool) -> Shape:
    q, k, v = named.values()
    dtype, batches = autocast_dtype(q), {}
    for name, x in named.items():
        if dtype not in FLOATING or autocast_dtype(x) is not dtype:
            raise bad_value(FUNCTION, name, "have one floating dtype with the others", x.dtype)
        check_on(FUNCTION, name, x, q.device)
        if x.dim() < 2 + gqa:
            raise bad_value(FUNCTION, name, f"have {2 + gqa} dimensions or more", x.dim())
        if gqa and (q.shape[-3] % x.shape[-3] if x.shape[-3] else q.shape[-3]):
            raise bad_value(FUNCTION, f"the heads of {name}", "divide those of q", x.shape[-3])
        batches[f"the batch of {name}"] = (*x.shape[:-3], q.shape[-3]) if gqa else x.shape[:-2]
    if k.shape[-1] != q.shape[-1]:
        raise bad_value(FUNCTION, "k", f"have the width {q.shape[-1]} of q", k.shape[-1])
    if v.shape[-2] != k.shape[-2]:
        raise bad_value(FUNCTION, "v", f"have the length {k.shape[-2]} of k", v.shape[-2])
    if any([is_known(size > MOST_ATTENDED) for size in (*k.shape[-2:], v.shape[-1])]):
        needs = f"have a length and widths of at most {MOST_ATTENDED}"
        raise bad_value(FUNCTION, "k and v", needs, (tuple(k.shape), tuple(v.shape)))
    if type(q) is Tensor and not torch.compiler.is_compiling() and len({*batches.values()}) == 1:
        return *q.shape[:-1], k.shape[-2]
    broadcast(FUNCTION, batches)
    batches.pop("the batch of v")
    return *broadcast(FUNCTION, batches), q.shape[-2], k.shape[-2]


def _check_mask(mask: Tensor, q: Tensor, shape: Shape, is_causal: bool) -> None:
    if is_causal:
        raise bad_value(FUNCTION, "attn_mask", "be None with is_causal=True", "a tensor")
    if autocast_dtype(mask) not in (torch.bool, torch.float32, autocast_dtype(q)):
        raise bad_value(FUNCTION, "attn_mask", "be bool, float32 or of q's dtype", mask.dtype)
    check_on(FUNCTION, "attn_mask", mask, q.device)
    check_broadcasts(FUNCTION, "attn_mask", mask.shape, shape)


def check_scale(scale: float | None, q: Tensor) -> float | None:
    """A finite scale must be finite in the precision of the scores too."""
    if scale is None:
        return None
    number = as_number(FUNCTION, "scale", scale)
    is_narrow = q.dtype is not torch.float64 and not torch.compiler.is_dynamo_compiling()
    if is_narrow and MOST_SCALE < abs(number) < math.inf:
        raise BadArgument(*bad_value(FUNCTION, "scale", "be in float32's range", scale).args)
    return number


def causal_as_given(mask: Any, is_causal: bool, q: Tensor) -> tuple[Tensor | None, bool]:
    """attn_mask and is_causal, without a bias of torch.nn.attention.bias."""
    if type(mask).__name__ != "CausalBias" or is_causal:
        return mask, is_causal
    length, keys = mask.seq_len_q, mask.seq_len_kv
    if mask.variant.name == "UPPER_LEFT" or length == keys:
        return None, True
    return q.new_ones((length, keys), dtype=torch.bool).tril(keys - length), False


def scale_of(q: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale


def factors_of(scale: float) -> tuple[float, float]:
    """Splits the scale between queries and keys, as stock does. Their product could overflow."""
    root = math.sqrt(abs(scale))
    return -root if scale < 0 else root, root


def with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.dim() == rank else x[(None,) * (rank - x.dim())]


def expanded(x: Tensor, batch: Sequence[int]) -> Tensor:
    return x if x.shape[:-2] == tuple(batch) else x.expand(*batch, *x.shape[-2:])


def _is_wider(own: int, size: int) -> bool:
    return is_known(size == 1) and is_known(own != 1)


class WideValues:
    """Where `v` has a larger batch than the weights, values that share them lie side by side."""

    def __init__(self, v: Tensor, shape: Sequence[int]) -> None:
        self.rank = max(v.dim(), len(shape))
        self.missing, self.sizes = self.rank - len(shape), with_rank(v, self.rank).shape
        batch = [*[1] * self.missing, *shape[:-2]]
        self.dims = [i for i, size in enumerate(batch) if _is_wider(self.sizes[i], size)]
        self.ends = list(range(self.rank - len(self.dims), self.rank))

    def joined(self, v: Tensor) -> Tensor:
        v = with_rank(v, self.rank)
        if self.dims:
            v = v.movedim(self.dims, self.ends).flatten(-1 - len(self.dims))
            for dim in self.dims:
                v = v.unsqueeze(dim)
        return v[(0,) * self.missing] if self.missing else v

    def parted(self, out: Tensor) -> Tensor:
        out = with_rank(out, self.rank)
        if not self.dims:
            return out
        sizes = [self.sizes[i] for i in (-1, *self.dims)]
        out = torch.unflatten(out.squeeze(self.dims), -1, sizes)
        return out.movedim(self.ends, self.dims).contiguous()
