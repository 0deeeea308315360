"""Changes what a few of torch's Python functions call, where no mode or kernel could step in."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._types import Function
from .lookup import require, unsupported
from .patches import Patch, applies


def redirect(feature: str, function: Function, name: str, replace: Function) -> None:
    """Makes a function use replace(original) where it says `name`.

    The name is one of its globals, or else an attribute of torch.overrides. Only this function is
    affected, and it stays the same object with the same source. So references that were taken
    earlier follow, and TorchScript and Dynamo's tables of functions notice nothing.
    """
    function = inspect.unwrap(function)  # another library may have wrapped it
    code, new_name = function.__code__, f"_torchrand_{function.__name__}_{name}"
    if new_name in code.co_names:
        return
    scope = function.__globals__ if name in function.__globals__ else vars(torch.overrides)
    if name not in code.co_names or name not in scope:
        raise unsupported(feature, f"{function.__qualname__} does not use {name}")
    scope[new_name] = replace(scope[name])
    names = tuple(new_name if each == name else each for each in code.co_names)
    function.__code__ = code.replace(co_names=names)


class _Waiting(importlib.abc.MetaPathFinder):
    """Calls `action` once `module` has been imported."""

    def __init__(self, module: str, action: Callable[[], None]) -> None:
        self.module, self.action = module, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec: Any = name == self.module and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: types.ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self.action()

        spec.loader.exec_module = execute_and_act
        return spec


def once_imported(module: str, action: Callable[[], None]) -> None:
    """Calls `action` now if the module has been imported, or else as soon as it is."""
    if module in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Waiting(module, action))


def redirect_dtensor_factories(feature: str, replace: Function) -> None:
    """Redirects the helper of DTensor's rand and randn, without importing it, which is slow."""
    module = "torch.distributed.tensor"

    @applies(Patch.DTENSOR_FACTORIES)
    def action() -> None:
        for name in ("rand", "randn"):
            redirect(feature, require(feature, f"{module}:{name}"), "_dtensor_init_helper", replace)

    once_imported(module, action)


@applies(Patch.DIRICHLET_GRADIENT)
def redirect_dirichlet(feature: str, replace: Function) -> None:
    """Redirects the autograd Function behind Dirichlet.rsample, and so behind Beta's."""
    redirect(feature, torch.distributions.Dirichlet.rsample, "_Dirichlet", replace)
