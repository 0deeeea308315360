"""How compiled code gets its keys on a GPU, in ways that a CUDA graph can replay.

docs/development/cuda.md says what each source then does.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._kernels import cuda
from .._operators.library import define_opaque
from .._torch import compiler, private


def _flat(keys: Sequence[Tensor]) -> Tensor:
    return torch.cat([key.reshape(-1) for key in keys])


def _keys_on_kernel(keys: list[Tensor], device: torch.device) -> Tensor:
    if cuda.is_capturing(device):
        raise cuda.frozen_error("compiled")
    return _flat(keys).to(device, non_blocking=True)


# The CPU's keys, end to end on a GPU. Inductor calls it outside the graphs that it captures.
_keys_on = define_opaque(
    "_keys_on(Tensor[] keys, Device device) -> Tensor",
    _keys_on_kernel,
    lambda keys, device: _flat(keys).to(device),
    torch.Tag.cudagraph_unsafe,
)


def beside_draw(key: Tensor, device: torch.device) -> Tensor:
    """Moves a CPU key to the GPU of a compiled draw. Any other key is returned unchanged."""
    crosses = key.is_cpu and compiler.is_gpu(device)
    if not crosses or private.transforming() or private.exporting() or not compiler.is_compiling():
        return key
    return _keys_on([key], device).view(key.shape)
