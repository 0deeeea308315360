"""Seeding other libraries from a key."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor

from .._sources.keys import as_one_key
from .._sources.overrides import set_aside
from ._seeding import restoring, seed_in_turn


@contextlib.contextmanager
def _seeded(key: Tensor) -> Iterator[None]:
    with set_aside(lambda mode: mode.generator is not None), restoring():
        next(seed_in_turn(key[None]))
        yield


def seeded(key: Tensor) -> contextlib.AbstractContextManager[None]:
    """Makes a context that seeds torch's CPU generator, `random` and NumPy's, and puts them back.

    Whatever draws from those, as any library's transforms do, then depends on the key alone. It
    suspends a `per_sample` around it, and an `override` that has a generator. The three generators
    belong to the process, so using it in two threads at once is an error.

    Args:
        key: One key, such as `fold_in(key, index)` for an item.

    Returns:
        The context manager.

    Example:
        >>> import random
        >>> def item(index):
        ...     with tr.data.seeded(tr.fold_in(tr.key(0), index)):
        ...         return random.random(), torch.rand(()).item()
        >>> item(5) == item(5) != item(6)
        True
    """
    return _seeded(as_one_key("data.seeded", key).to("cpu", copy=True))
