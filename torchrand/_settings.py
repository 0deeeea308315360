"""The options of `torchrand.enable` that are in force."""

from typing import NamedTuple


class Settings(NamedTuple):
    attention: bool
    drop_in: bool


current: Settings | None = None  # which is None while torchrand is not enabled


def converts_everything() -> bool:
    """Whether `enable(drop_in=False)` is in force."""
    return current is not None and not current.drop_in


def wants_attention() -> bool:
    """Whether `enable(attention=True)` is in force."""
    return current is not None and current.attention
