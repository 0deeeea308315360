"""Random crops."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments.docstrings import ON_ROWS, documented
from .._arguments.dtypes import FLOAT8, REAL
from .._arguments.errors import bad_value
from .._arguments.memory import check_allocates, is_concrete
from .._arguments.shapes import Size, as_shape
from .._arguments.tensors import check_tensor
from .._arguments.window import Window
from .._elementwise.dtensor import refuse_blocks
from .._kernels.native import Sampler, entry
from .._operators.library import define_composite
from .._record.listening import listed
from .._sources.source import Generators, parse_source
from .._torch.compiler import is_known
from .integers import RANDINT
from .slices import take_slices

_CROP = Sampler("crop", (*REAL, *FLOAT8), (*REAL, *FLOAT8))


@documented(ON_ROWS)
def random_crop(
    input: Tensor,
    size: Size,
    *,
    generator: Generators | None = None,
    key: Tensor | None = None,
    window: Window | None = None,
) -> Tensor:
    """Cuts a block out of the trailing dimensions, at a random offset.

    Args:
        input: A tensor of any dtype.
        size: The block's shape. A batch of keys gives each leading row an offset of its own.

    Returns:
        A contiguous copy of the block.

    Example:
        >>> tr.random_crop(torch.arange(16).view(4, 4), (2, 2), key=tr.key(1))
        tensor([[10, 11],
                [14, 15]])
    """
    if not is_dynamo_compiling() and isinstance(size, (tuple, list, int)):
        operands = input, 1 if isinstance(size, int) else len(size)
        result = entry.draw_rows(_CROP, size, None, None, operands, window, generator, key)
        if result is not None:
            return result
    function = "random_crop"
    refuse_blocks(function, window, input)
    check_tensor(function, "input", input)
    source = parse_source(function, generator, key)
    crop, batch = as_shape(function, "size", size), len(source.batch())
    kept = input.dim() - len(crop)
    if kept < batch or any([is_known(n > input.shape[kept + i]) for i, n in enumerate(crop)]):
        needs = f"fit in the trailing dimensions of {tuple(input.shape[batch:])}"
        raise bad_value(function, "size", needs, crop)
    rows, device = input.shape[:batch], input.device
    check_allocates((*input.shape[:kept], *crop), input.dtype, device)
    key = source.take_key(rows, (*rows, len(crop)), device)

    # On a GPU, and wherever autograd or a tracer must follow, torch's own indexing makes the copy.
    block, is_view = input, True
    for i, n in enumerate(crop):
        bounds, place = (0, input.shape[kept + i] - n + 1), ((*rows, len(crop)), (*[0] * batch, i))
        start = RANDINT.call(None, key, (*rows, 1), bounds, torch.int64, device, place)
        is_view = not batch and start.is_cpu and is_concrete(start)
        if is_view:
            block = block.narrow(kept + i, int(start), n)
        else:
            block = take_slices(block, kept + i, start + torch.arange(n, device=device))
    block = block.clone(memory_format=torch.contiguous_format) if is_view else block.contiguous()
    return listed(function, block, key, (*rows, len(crop)))


define_composite("random_crop", "Tensor input, Tensor key, SymInt[] size", random_crop)
