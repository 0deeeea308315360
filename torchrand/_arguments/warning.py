"""Warnings that point at the user's own line, however deep in torch or torchrand they arise."""

from __future__ import annotations

import inspect
import warnings

from .._torch import private

warned: set[tuple[object, ...]] = set()


@private.at_trace_time
def warn_once(subject: str, message: str, at_each_place: bool = True) -> None:
    """Warns of a subject once at each line that causes it, or else once in all."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torchrand"):
        frame, level = frame.f_back, level + 1
    place = (frame.f_code.co_filename, frame.f_lineno) if frame and at_each_place else ()
    if (subject, *place) not in warned:
        warned.add((subject, *place))
        warnings.warn(message, stacklevel=level)
