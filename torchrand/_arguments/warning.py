"""Warnings that point at the user's own line, however deep in torch or torchrand they arise."""

import warnings

from .._torch import frames, private

warned: set[tuple[object, ...]] = set()


@private.at_trace_time
def warn_once(subject: str, message: str, at_each_place: bool = True) -> None:
    """Warns of a subject once at each line that causes it, or else once in all."""
    occasion = (subject, frames.users_place()) if at_each_place else (subject,)
    if occasion not in warned:
        warned.add(occasion)
        users = [frames.is_users(frame) for frame in frames.outwards()][1:]
        warnings.warn(message, stacklevel=[*users, True].index(True) + 1)
