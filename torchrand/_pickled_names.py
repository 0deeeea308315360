"""The private modules that pickles name, though their contents now live elsewhere.

A pickle names a function or class by its module, so the modules that a release's pickles name must
stay importable.
"""

import sys
import types
from collections.abc import Mapping

from ._convert.override import Serving
from ._convert.patch import Patch, PatchedForward, _stored_forward
from ._convert.per_sample import _Block

# Since 0.2.0, pickles name these classes by these modules.
_HOMES: dict[type, str] = {
    Serving: "_serving.override",
    Patch: "_serving.patch",
    PatchedForward: "_serving.patch",
    _Block: "_serving.per_sample",
}
# Those of 0.1.0.
_MODULES = (
    *("_categorical", "_checkpoint", "_continuous", "_discrete", "_dropout", "_factories"),
    *("_gamma", "_integers", "_keys", "_native", "_noise", "_override", "_patch", "_permute"),
    *("_rounding", "_source"),
)


def keep_old_modules(public: Mapping[str, object]) -> None:
    """Makes each of those modules importable, with the public names and those of patches."""
    private_names = {"_stored_forward": _stored_forward, **{kind.__name__: kind for kind in _HOMES}}
    for kind, home in _HOMES.items():
        sys.modules[f"torchrand.{home}"] = sys.modules[kind.__module__]
        kind.__module__ = f"torchrand.{home}"
    for name in (*_MODULES, "_serving"):
        module = sys.modules[f"torchrand.{name}"] = types.ModuleType(f"torchrand.{name}")
        vars(module).update(public, **private_names)
