"""Finding the source that `torchrand.override` has set for stock calls."""

from __future__ import annotations

from typing import Any

from torch.overrides import TorchFunctionMode

from .._arguments.warning import warn_once
from .._torch import private


class Override(TorchFunctionMode):
    """A mode that has stock calls draw from `generator`, or for None from the default source."""

    generator: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def innermost_override() -> Any:
    """The Override that a stock call would meet first, or None."""
    found = [mode for mode in private.function_modes() if isinstance(mode, Override)]
    return found[-1] if found else None


def active_override() -> Any:
    """The same, but None while function modes are off. It is quick when there are none."""
    return innermost_override() if private.in_function_mode() else None


def warn_of_default_source(function: str) -> None:
    """torchrand's own calls ignore an override's generator, which their caller may not expect."""
    override = active_override()
    if override is not None and override.generator is not None:
        warn_once(
            function,
            f"torchrand.{function} draws from the default source, and not from the generator of "
            "the override or patch around it. Give it, or its layer, that generator as generator=",
        )
