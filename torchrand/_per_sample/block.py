"""Randomness that belongs to the sample, inside a `with` block."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments.errors import bad_value
from .._convert.override import Serving, extend_reach, prove_checkpoints_if_used
from .._sources import draw_count
from .._sources.draw_count import Tally
from .._sources.keys import Integers, as_int64, as_one_key, fold_in, split
from .._sources.layouts import as_layout
from .._sources.overrides import remove_overrides
from .._sources.sample_keys import SampleKeys
from .._torch import compiler, private

_FUNCTION = "per_sample"


class Block:
    """The context that `per_sample` makes. Blocks that share a `tally` count their draws as one."""

    def __init__(self, samples: SampleKeys, tally: Tally) -> None:
        extend_reach()
        self.samples, self._mode, self._tally = samples, Serving(samples, True), tally

    def __getstate__(self) -> dict[str, Any]:
        keys = {"own": self.samples.own, "shared": self.samples.shared}
        return {**keys, "options": self.samples.layout.options(), "drawn": int(self._tally.drawn)}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if "_mode" in stored:  # as in 0.3.0 and earlier releases
            samples = stored["_mode"].generator
        else:
            layout = as_layout(_FUNCTION, len(stored["own"]), **stored["options"])
            samples = SampleKeys(stored["own"], stored["shared"], layout)
        Block.__init__(self, samples, Tally(stored.get("drawn", 0)))

    def __enter__(self) -> None:
        if is_dynamo_compiling() and any([each is self._mode for each in private.function_modes()]):
            compiler.break_graph("a torchrand.per_sample block is entered inside itself")
        try:
            draw_count.begin(self._tally)
            self._mode.__enter__()
        except KeyboardInterrupt:
            self.forget()
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if is_dynamo_compiling() or private.function_modes()[-1:] == [self._mode]:
                self._mode.__exit__(kind, error, traceback)
                draw_count.end(self._tally, kind is None)
                prove_checkpoints_if_used()
            elif self._mode in private.function_modes():  # or else the process was forked inside
                remove_overrides(lambda mode: mode is self._mode)
                draw_count.end(self._tally, False)
                if kind is None:
                    raise draw_count.interleaved()
        except KeyboardInterrupt:
            self.forget()
            raise

    def forget(self) -> None:
        """Closes a block that Ctrl-C has left half open."""
        remove_overrides(lambda mode: mode is self._mode)
        draw_count.forget(self._tally)


def new_block(
    function: str,
    key: Tensor,
    ids: Integers,
    tally: Tally,
    dim: int = 0,
    layout: str | None = None,
    lengths: Integers | None = None,
    shared: bool = False,
) -> Block:
    key = as_one_key(function, key)
    ids = as_int64(function, "ids", ids, key.device)
    if ids.dim() != 1:
        raise bad_value(function, "ids", "have one dimension", f"shape {tuple(ids.shape)}")
    rules = as_layout(function, ids.shape[0], dim, layout, lengths, shared)
    for_all, parent = split(key)
    return Block(SampleKeys(fold_in(parent, ids), for_all, rules), tally)


def per_sample(
    key: Tensor,
    ids: Integers,
    *,
    dim: int = 0,
    layout: str | None = None,
    lengths: Integers | None = None,
    shared: bool = False,
) -> contextlib.AbstractContextManager[None]:
    """Makes a context in which a sample's draws do not depend on its batch.

    It covers every draw that names no source, stock's or torchrand's. A sample's values depend only
    on `key`, its id, how many draws came before in the block, and the element's index along each
    axis. Entering the block again goes on counting, and a new block repeats the draws.

    With no option, a draw must have one row for each sample along `dim`, or have no dimensions, in
    which case all the samples share it. Any other is a `ValueError` that names the option to pass.
    Draws that are not elementwise, such as `randperm`, are a `ValueError` too. So is one that names
    a generator or a window, or is on a DTensor or a jagged tensor, under `vmap`, or in a CUDA graph
    that is captured by hand. Awaiting in a block while another task draws is a `RuntimeError`.

    Seeding torch in a block, or drawing through `random`, NumPy's global generator, TorchScript,
    C++ or `torch.ops.aten`, is a `RuntimeError`, or a warning if another thread may be the cause.
    Once an autograd Function has run in the block, seeding is allowed, for reversible layers.

    Draws inside `torchrand.stock`, and fills of a Parameter itself, as a lazy layer makes, are no
    sample's and are not counted. They break a compiled graph. Keep `key` and `ids` on the CPU.

    Args:
        key: This step's key, which is the same for all its micro-batches and ranks.
        ids: An integer for each sample of this batch.
        dim: The batch axis. Attention's is always the first.
        layout: What a batch axis with several rows for each sample holds: "adjacent" for an equal
            run of rows for each sample in turn, or "stacked" for the whole batch several times.
        lengths: Each sample's number of tokens, for a flattened batch: `(1, tokens, ...)`,
            `(tokens, ...)`, and attention over those. Each token gets what it would in a padded
            batch, and any after the last sample are padding. With a `layout`, it may have a
            number for each row of the padded batch.
        shared: Whether a draw that does not fit is the same for all samples, and so no error.

    Returns:
        The context manager. It leaves torch's generator alone, and holds for this thread.

    Example:
        >>> with tr.per_sample(tr.key(0), [5, 6, 7]):
        ...     batch = torch.rand(3, 10)
        >>> with tr.per_sample(tr.key(0), [6]):
        ...     alone = torch.rand(1, 4)
        >>> torch.equal(alone[0], batch[1, :4])
        True
        >>> with tr.per_sample(tr.key(0), [7, 6], lengths=[3, 4]):
        ...     flattened = torch.rand(1, 7)
        >>> torch.equal(flattened[0, 3:], alone[0])
        True
    """
    return new_block(_FUNCTION, key, ids, Tally(), dim, layout, lengths, shared)


# The name that pickles carry.
per_sample.Block = Block  # type: ignore[attr-defined]
Block.__module__, Block.__qualname__ = "torchrand", "per_sample.Block"
