"""Randomness that belongs to the sample, inside a `with` block."""

from __future__ import annotations

import contextlib
import functools

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments.errors import bad_value
from .._arguments.numbers import as_integer
from .._sources import draw_count
from .._sources.keys import Integers, as_int64, as_one_key, fold_in, split
from .._sources.overrides import remove_overrides
from .._sources.samples import Samples
from .._torch import private
from .override import Serving, extend_reach, prove_checkpoints_if_used

_FUNCTION = "per_sample"


class _Block:
    """It may be entered again, and then gives the same draws."""

    _arguments: tuple[Tensor, Tensor] | None = None  # which 0.3.0 did not keep

    def __init__(self, samples: Samples, arguments: tuple[Tensor, Tensor] | None = None) -> None:
        self._mode, self._arguments = Serving(samples, True), arguments

    def __reduce__(self) -> tuple[object, ...]:
        samples = self._mode.generator
        if self._arguments is None:
            return _Block, (samples,)
        return functools.partial(per_sample, dim=samples.dim), self._arguments

    def __enter__(self) -> None:
        draw_count.begin()
        self._mode.__enter__()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if is_dynamo_compiling() or private.function_modes()[-1:] == [self._mode]:
            self._mode.__exit__(kind, error, traceback)
            (draw_count.end if kind is None else draw_count.abandon)()
            prove_checkpoints_if_used()
        elif self._mode in private.function_modes():  # or else this process was forked inside it
            remove_overrides(lambda mode: mode is self._mode)
            draw_count.abandon()
            if kind is None:
                raise draw_count.interleaved()


def per_sample(
    key: Tensor, ids: Integers, *, dim: int = 0
) -> contextlib.AbstractContextManager[None]:
    """Makes a context in which a sample's draws do not depend on its batch.

    It covers every draw that names no source, stock's or torchrand's. A sample's values depend only
    on `key`, its id, how many draws came before in the block, and the element's index along each
    axis. A draw with no dimensions, or of size 1 along `dim` in a larger batch, is the same for all
    samples. Any other that does not fit the batch is a `ValueError`.

    Draws that are not elementwise, such as `randperm`, are a `ValueError` too. So is one with a
    window, on a DTensor or a jagged tensor, under `vmap`, or in a CUDA graph that is captured by
    hand. Awaiting in a block while another task draws is a `RuntimeError`.

    Seeding torch in a block, or drawing through TorchScript, C++ or `torch.ops.aten`, is a
    `RuntimeError`, or a warning if another thread may be the cause. torchrand notices these because
    they move torch's CPU generator. A draw on a GPU does not move it, and so goes unnoticed.
    Once an autograd Function has run in the block, seeding is allowed, for reversible layers.

    Draws inside `torchrand.stock`, and fills of a Parameter itself, as a lazy layer makes, are no
    sample's and are not counted. They break a compiled graph. Keep `key` and `ids` on the CPU.

    Args:
        key: This step's key, which is the same for all its micro-batches and ranks.
        ids: An integer for each sample of this batch.
        dim: The batch axis. If that is a multiple of `len(ids)` long, each sample has an equal run.

    Returns:
        The context manager. It leaves torch's generator alone, and holds for this thread.

    Example:
        >>> with tr.per_sample(tr.key(0), [5, 6, 7]):
        ...     batch = torch.rand(3, 10)
        >>> with tr.per_sample(tr.key(0), [6]):
        ...     alone = torch.rand(1, 4)
        >>> torch.equal(alone[0], batch[1, :4])
        True
    """
    key, dim = as_one_key(_FUNCTION, key), as_integer(_FUNCTION, "dim", dim)
    ids = as_int64(_FUNCTION, "ids", ids, key.device)
    if ids.dim() != 1:
        raise bad_value(_FUNCTION, "ids", "have one dimension", f"shape {tuple(ids.shape)}")
    extend_reach()
    shared, parent = split(key)
    return _Block(Samples(fold_in(parent, ids), shared, dim), (key.clone(), ids.clone()))
