"""The private names that the pickles of 0.3.0 and earlier releases hold.

A pickle names a function or class by its module, so each of these modules must stay importable.
Where a name has moved, a stand-in module holds it. tests/stream/test_frozen.py opens them all.
"""

import sys
import types
from collections.abc import Mapping

from ._convert.override import Serving, serving
from ._convert.patch import Patch, PatchedForward
from ._per_sample.block import Block
from ._sources.sample_keys import SampleKeys
from ._sources.source import Generators

# These names are still in their modules. One that moves needs a stand-in too:
# _convert.stock._Block, _convert.stock._Mode, _record.positions.Positions and data._order.Order.
_GONE = (
    *("_categorical", "_checkpoint", "_continuous", "_discrete", "_dropout", "_factories"),
    *("_gamma", "_integers", "_keys", "_native", "_noise", "_override", "_patch", "_permute"),
    *("_rounding", "_source"),
    *("_serving", "_serving.override", "_serving.patch", "_serving.per_sample"),
    *("_convert.per_sample", "_sources.samples"),
)


def _stored_forward(generator: Generators | None, attention: bool) -> PatchedForward:
    """A patched module's forward, to which the pickle then gives the rest of its state."""
    forward = PatchedForward.__new__(PatchedForward)
    forward.mode = serving("patch", generator, attention)
    return forward


def keep_old_modules(public: Mapping[str, object]) -> None:
    """Makes the modules that are gone importable, with the public names and those of blocks."""
    moved = {each.__name__: each for each in (Serving, Patch, _stored_forward)}
    moved |= {"_Block": Block, "Samples": SampleKeys}
    for name in _GONE:
        module = sys.modules[f"torchrand.{name}"] = types.ModuleType(f"torchrand.{name}")
        vars(module).update(public, **moved)
