"""Has torch's checkpoints recompute a function as it was first run.

Backward comes after the `with` blocks around forward have ended, and perhaps after `disable`. It
would otherwise get other masks than forward did.
"""

from __future__ import annotations

import contextlib

from .. import _settings
from .._sources import draw_count
from .._sources.overrides import marking_stock, overrides
from .._torch import checkpoints
from .._types import Function
from .switch import switched


def _as_now(function: Function) -> Function:
    settings, modes, counting = _settings.current, overrides(), draw_count.replaying()

    def recompute(*args: object, **kwargs: object) -> object:
        with switched(settings), marking_stock(None), contextlib.ExitStack() as stack:
            for context in counting(), *modes:
                stack.enter_context(context)
            return function(*args, **kwargs)

    return recompute


def follow_checkpoints() -> None:
    checkpoints.wrap_recomputation(_as_now)
