"""The wording of refusals. In every check, `function` is the public name that an error carries."""

import torch


def bad_value(function: str, name: str, needs: str, value: object) -> ValueError:
    return ValueError(f"torchrand.{function}: {name} must {needs}, got {value}")


def bad_type(function: str, name: str, needs: str, value: object) -> TypeError:
    found = value if isinstance(value, torch.dtype | torch.layout | type) else type(value).__name__
    return TypeError(f"torchrand.{function}: {name} must be {needs}, got {found}")


class Unavailable(RuntimeError):
    """A draw that the build has no kernels for, or whose write torch forbids. Nothing changed."""


class SourceMismatch(ValueError):
    """A list of generators, or the batch of `per_sample`, that does not fit the draw."""


class OutOfRange(IndexError, ValueError):
    """A bad index: an IndexError as in torch, and a ValueError as any bad value is here."""
