"""How a draw reaches the records that its thread has open.

While a record is open, its thread skips the C++ fast path, so that each draw passes through Python
and is listed there. Compiled code calls the operators and not the functions, so the operators'
kernels list draws too. Stock's draws are listed by the kernels of stock_draws.py.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._kernels import cuda
from .._torch import compiler, frames, private
from .._torch.checkpoints import recomputing
from .._types import Kwargs
from .draw import Draw
from .logs import open_records, this_threads_logs
from .positions import Positions


class _Thread(threading.local):
    # None: each draw is listed as it is.
    # [fields]: the next draw is listed with these fields, which empties the list.
    # []: draws are not listed.
    pending: list[Kwargs] | None = None


_thread = _Thread()


def is_listening() -> bool:
    """Whether a record may want a draw that is made now. One that is being traced is not made."""
    return not is_dynamo_compiling() and len(open_records) > 0 and not compiler.is_tracing()


@contextlib.contextmanager
def _with_pending(pending: list[Kwargs]) -> Iterator[None]:
    before, _thread.pending = _thread.pending, pending
    try:
        yield
    finally:
        _thread.pending = before


def listed_as(**fields: object) -> contextlib.AbstractContextManager[None]:
    """Makes the draws inside count as one: the first, with these fields in place of its own."""
    if not is_listening():
        return contextlib.nullcontext()
    if _thread.pending is None:
        return _with_pending([fields])
    _thread.pending[:] = [fields | each for each in _thread.pending]
    return contextlib.nullcontext()


def unlisted() -> contextlib.AbstractContextManager[None]:
    """Hides the draws inside, which repeat one that is listed elsewhere."""
    return _with_pending([]) if is_listening() else contextlib.nullcontext()


def _copy_of(key: Tensor) -> Tensor | None:
    """The keys on the CPU, with all the rows of any vmap, or None if they have no values yet."""
    key = private.innermost(key)
    if type(key) is not Tensor or key.is_meta or cuda.is_capturing(key.device):
        return None
    with private.no_function_modes(), private.no_dispatch_modes(), private.no_transforms():
        return torch.tensor(key.tolist(), dtype=torch.int64, device="cpu").view(key.shape)


def is_wanted() -> bool:
    """Whether a draw that is made now belongs in one of this thread's records."""
    return (
        is_listening() and bool(this_threads_logs()) and _thread.pending != [] and not recomputing()
    )


def _identity_across_passes(draw: Draw) -> object:
    """What a draw in backward shares with the one in forward that it makes again."""
    if draw.key is None:  # a compiled backward has another place than its forward
        return draw.function, draw.shape, draw._state
    return draw.function, draw.shape, draw.place, hash(tuple(draw.key.flatten().tolist()))


def add(function: str, result: Tensor, key: Tensor | None, **fields: Any) -> None:
    """Lists a draw that `is_wanted`."""
    shown = {"shape": result.shape, "dtype": result.dtype, "device": result.device}
    fields |= {"function": function, **shown, **(_thread.pending.pop() if _thread.pending else {})}
    fields |= {"place": frames.users_place(), "_in_backward": private.backward_id() != -1}
    fields["shape"] = torch.Size(fields["shape"])
    draw = Draw(key=key if key is None else _copy_of(key), **fields)
    identity = _identity_across_passes(draw)
    for log in this_threads_logs():
        if not draw._in_backward:
            log.forward_draws.add(identity)
        elif identity in log.forward_draws:
            continue  # another library's checkpoint is recomputing it
        log.draws.append(draw)
        if log.on_draw is not None:
            log.on_draw(draw, result)


def listed(
    function: str, result: Tensor, key: Tensor, size: Sequence[int], *geometry: Sequence[int] | None
) -> Tensor:
    """Lists a draw of torchrand's, and returns its result.

    It has a position for each element of `size`. The geometry is any mask_shape, window_shape and
    window_start.
    """
    if is_wanted() and 0 not in size:
        add(function, result, key, _positions=Positions.of(key.dim() - 1, size, *geometry))
    return result


def list_operator(
    name: str, result: Tensor, key: object, size: Sequence[int], *geometry: Sequence[int] | None
) -> None:
    """Lists a call of an operator's kernel, unless it may be backward drawing again."""
    if open_records and isinstance(key, Tensor) and private.backward_id() == -1:
        listed(name.lstrip("_"), result, key, size, *geometry)
