"""Serves a model's stock random calls with torchrand, within its forward."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from typing import Any

import torch

from .._arguments.errors import bad_type
from .._sources.source import Generators
from .._types import Function
from .override import Serving, serving


class PatchedForward:
    """Stands as a module's `forward`. Every submodule has one, since any may be called alone.

    A hook would do less: torch.compile does not notice one being added.
    """

    def __init__(self, module: torch.nn.Module, mode: Serving | None, own: Function | None) -> None:
        # `own` is an instance's own forward. `mode` is None once the patch has been undone.
        self.module, self.mode, self.own = module, mode, own

    def __call__(self, *args: object, **kwargs: object) -> object:
        forward = self._original()
        if self.mode is None or self.mode.is_innermost():
            return forward(*args, **kwargs)
        with self.mode:
            return forward(*args, **kwargs)

    def _original(self) -> Function:
        if self.own is not None:
            return self.own
        return functools.partial(type(self.module).forward, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original())

    @property
    def __code__(self) -> types.CodeType:  # torch.export reads it
        return type(self.module).forward.__code__

    def __deepcopy__(self, memo: dict[int, Any]) -> PatchedForward:
        # The copy shares the generator, as a torchrand.nn layer's does.
        module, own = copy.deepcopy((self.module, self.own), memo)
        return memo.get(id(self)) or PatchedForward(module, self.mode, own)


class Patch:
    """What torchrand.patch returns."""

    def __init__(self, model: torch.nn.Module, mode: Serving) -> None:
        self._changes = []
        for module in model.modules():
            before = vars(module).get("forward")
            own = before.own if isinstance(before, PatchedForward) else before
            after = vars(module)["forward"] = PatchedForward(module, mode, own)
            self._changes.append((module, before, after))

    def undo(self) -> None:
        """Puts the model back as it was. Patches are undone newest first.

        If another library has wrapped a forward since, its wrapper stays, and ours does nothing.
        """
        for module, _, after in self._changes:
            now = vars(module).get("forward")
            if now is not after and isinstance(now, PatchedForward) and now.mode is not None:
                raise RuntimeError("torchrand.patch: it was patched again since: undo that first")
        while self._changes:
            module, before, after = self._changes.pop()
            after.mode = None
            if vars(module).get("forward") is after:
                del vars(module)["forward"]
                if before is not None:
                    vars(module)["forward"] = before


def patch(
    model: torch.nn.Module, generator: Generators | None = None, *, attention: bool = False
) -> Patch:
    """Applies `override` within the forward of a model, and of each of its submodules.

    A patched model pickles, deep-copies, compiles and loads its old weights. A copy shares the
    Generator. The replicas of `nn.DataParallel` call the original's forward, and so fail: use DDP.

    Args:
        model: The model to change. Its weights and its class stay as they are.
        generator: A `Generator` to draw from. By default the draws follow `torch.manual_seed`.
        attention: As for `override`.

    Returns:
        A handle, whose `undo()` puts the model back as it was.

    Example:
        >>> model = torch.nn.Dropout()
        >>> handle = tr.patch(model, tr.Generator(1))
        >>> torch.equal(model(torch.ones(9)), tr.dropout(torch.ones(9), key=tr.key(1)))
        True
        >>> handle.undo()
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise bad_type("patch", "model", "a torch.nn.Module that is not scripted", model)
    return Patch(model, serving("patch", generator, attention))


# The names that pickles carry, which stay wherever these classes move.
for _name, _kind in ("Forward", PatchedForward), ("Handle", Patch):
    setattr(patch, _name, _kind)
    _kind.__module__, _kind.__qualname__ = "torchrand", f"patch.{_name}"
