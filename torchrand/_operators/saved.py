"""What backward keeps, in forms that nothing can spoil.

A key or an index must come back to the bit. Saved-tensor hooks may round what they store, and the
caller may change a key after the draw, so these are not saved as tensors usually are.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._torch import private
from .launch import Key
from .library import define_opaque


def _as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(dtype)


def _to_bytes(integers: Tensor) -> Tensor:
    return _as_dtype(integers, torch.uint8)


def _from_bytes(stored: Tensor, _: Tensor) -> Tensor:
    return _as_dtype(stored, torch.int64)


# A compiler would drop a plain copy, and it shows all that it saves to the hooks. So there the copy
# is an operator, and is made of bytes, which half precision holds exactly. The gradient is passed
# to the second operator only to keep it in the backward graph.
_store = define_opaque("_store(Tensor integers) -> Tensor", _to_bytes, _to_bytes)
_restore = define_opaque(
    "_restore(Tensor stored, Tensor gradient) -> Tensor", _from_bytes, _from_bytes
)


_MOST_COPIED = 2**17  # integers. Copying a key for each element would cost more than the draw.


@dataclass
class _Borrowed:
    """A large tensor that was not copied, and its version, by which a change to it shows."""

    tensor: Tensor
    version: int


def keep(integers: Tensor) -> Key | _Borrowed:
    """A key or an index, in a form to be held as an attribute of autograd's context."""
    if type(integers) is not Tensor:  # it is being traced
        return _store(integers)
    if private.is_special(integers):
        return integers.clone()
    if integers.shape == (2,) and integers.is_cpu and integers.dtype is torch.int64:
        return tuple(integers.tolist())
    if integers.numel() <= _MOST_COPIED or integers.is_inference():
        return integers.clone()
    return _Borrowed(integers, private.version_of(integers))


def restore(kept: Key | _Borrowed, gradient: Tensor) -> Key:
    if isinstance(kept, _Borrowed):
        if private.version_of(kept.tensor) != kept.version:
            raise RuntimeError(
                f"torchrand: a batch of more than {_MOST_COPIED // 2} keys was changed in place "
                "between a draw and its backward: change a clone of it instead"
            )
        return kept.tensor
    if isinstance(kept, tuple) or kept.dtype is not torch.uint8:
        return kept
    return _restore(kept, gradient.detach())
