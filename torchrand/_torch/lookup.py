"""Finds torch's private names, so that one which is gone disables a feature and not the import."""

from __future__ import annotations

import pkgutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

import torch

from .._types import Decorated

T = TypeVar("T")


def unsupported(feature: str, finding: str) -> RuntimeError:
    return RuntimeError(
        f"torchrand: {feature} cannot work with torch {torch.__version__}, in which {finding}. "
        "Use a newer torchrand, or a version of torch that this one supports"
    )


def require(feature: str, path: str) -> Any:
    """The object at "module:attribute.attribute", or else an error that names the feature."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        raise unsupported(feature, f"{path.replace(':', '.')} is missing") from None


class Missing:
    """Stands in for a function that torch lacks, and raises when it is called."""

    def __init__(self, message: str) -> None:
        self.message, self.__name__ = message, "missing"

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(self.message)


def find(feature: str, path: str) -> Any:
    """As `require`, for use at import: the error comes when the result is called."""
    try:
        return require(feature, path)
    except RuntimeError as error:
        return Missing(str(error))


def needs(feature: str, *paths: str) -> Callable[[Decorated], Decorated]:
    """Decorates a function that reads these names. If one is gone, calling it says so."""
    missing = [each for path in paths if isinstance(each := find(feature, path), Missing)]
    return lambda function: missing[0] if missing else function  # type: ignore[return-value]


def isolated(function: Callable[[], T]) -> T:
    """Calls a function in a new thread, where none of the caller's modes or hooks is active."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return outcome.result()
