"""The options of `torchrand.enable` that are in force."""

from typing import NamedTuple


class Settings(NamedTuple):
    attention: bool
    drop_in: bool


current: Settings | None = None  # which is None while torchrand is not enabled


def is_drop_in() -> bool:
    return current is not None and current.drop_in
