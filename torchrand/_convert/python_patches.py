"""Serves the few stock calls whose Python code must be changed: see _torch/redirects.py.

Once made, a change stays. It does what stock did whenever nothing is being served.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import _settings
from .._arguments.tensors import PLAIN_TYPES
from .._sources.overrides import Override, active_override, in_stock_block, marks
from .._sources.sample_keys import samples_of
from .._torch import private
from .._torch.dispatcher import hidden_from_dynamo
from .._torch.patches import Patch, applies
from .._torch.redirects import redirect, redirect_dirichlet, redirect_dtensor_factories
from .._types import Function
from .kernels import is_foreign, serve_enabled
from .table import DIRICHLET, SERVED, serve


def _is_enabled_for(tensor: object) -> bool:
    if not (_settings.converts_everything() and isinstance(tensor, Tensor)) or private.exporting():
        return False
    if is_dynamo_compiling():
        return True
    return not (marks.reason or private.jit_tracing() or is_foreign(tensor))


def _with_our_gradient(stock: type[torch.autograd.Function]) -> types.SimpleNamespace:
    """Stock's backward for a Dirichlet is not finite at large concentrations."""

    def apply(concentration: Tensor) -> Tensor:
        override = active_override()
        if override is None and not _is_enabled_for(concentration):
            return stock.apply(concentration)
        if override is None and not is_dynamo_compiling():
            return serve_enabled(DIRICHLET, "Dirichlet", stock.apply, (concentration,), {})
        generator = None if override is None else samples_of() or override.generator
        return serve(DIRICHLET, "Dirichlet", stock.apply, (concentration,), {}, generator)

    return types.SimpleNamespace(apply=apply)


def _by_filling(stock: Function) -> Function:
    """Stock draws each shard as a plain tensor, which from the default source would repeat."""

    def make(factory: Function, *args: object, requires_grad: bool, **kwargs: object) -> Tensor:
        if in_stock_block() or not (_settings.converts_everything() or active_override()):
            return stock(factory, *args, requires_grad=requires_grad, **kwargs)
        result = stock(torch.empty, *args, requires_grad=False, **kwargs)
        result = result.uniform_() if factory is torch.rand else result.normal_()
        return result.requires_grad_(requires_grad)

    return make


def _asking(has_torch_function: Function) -> Function:
    def asks(tensor: object) -> bool:
        return has_torch_function(tensor) or (not is_dynamo_compiling() and _is_enabled_for(tensor))

    return hidden_from_dynamo(asks)


def _answering(handle_torch_function: Function) -> Function:
    def answer(
        function: Function, tensors: Sequence[Tensor | None], /, *args: object, **kwargs: object
    ) -> object:
        if torch.overrides.has_torch_function(tensors):
            return handle_torch_function(function, tensors, *args, **kwargs)
        return serve_enabled(SERVED[function], function.__name__, function, args, kwargs)

    return hidden_from_dynamo(answer)


def _apart_from_overrides(has_torch_function: Function) -> Function:
    def asks(tensors: Sequence[Tensor | None]) -> bool:
        if is_dynamo_compiling() or not has_torch_function(tensors):
            return has_torch_function(tensors)
        modes = private.function_modes()
        return not modes or not (
            all(isinstance(mode, Override) for mode in modes)
            and all(x is None or type(x) in PLAIN_TYPES for x in tensors)
        )

    return asks


# These are taken at import, since transformers replaces the initialisers while it builds a model.
_GUMBEL_SOFTMAX, _KAIMING_UNIFORM = F.gumbel_softmax, nn.init.kaiming_uniform_
_ASKERS = _GUMBEL_SOFTMAX, _KAIMING_UNIFORM, nn.init.uniform_, nn.init.normal_
_FAST_PATHS = [
    layer.forward
    for layer in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
]


_FEATURE = "converting stock's calls"


@applies(Patch.WRAPPED_INITIALISERS)
def _keep_own_names() -> None:
    """An initialiser names itself to a mode by a global, which another library may replace."""
    for function in _ASKERS:
        if function.__name__ in function.__code__.co_names:
            redirect(_FEATURE, function, function.__name__, functools.partial(_first, function))


def _first(function: Function, _: object) -> Function:
    return function


@functools.cache
def _prepare() -> None:
    redirect_dirichlet(_FEATURE, _with_our_gradient)
    redirect_dtensor_factories(_FEATURE, _by_filling)
    _keep_own_names()


@applies(Patch.PYTHON_SAMPLERS)
def prepare_for_enable() -> None:
    """Makes two functions ask us, as they would a mode. Their steps would give other values."""
    _prepare()
    for function, question in (
        (_GUMBEL_SOFTMAX, "has_torch_function_unary"),
        (_KAIMING_UNIFORM, "has_torch_function_variadic"),
    ):
        redirect("torchrand.enable", function, "handle_torch_function", _answering)
        redirect("torchrand.enable", function, question, _asking)


@applies(Patch.TRANSFORMER_FAST_PATHS)
def prepare_for_override() -> None:
    """Keeps the transformers' fast paths, which draw nothing, and which any mode would turn off."""
    _prepare()
    for forward in _FAST_PATHS:
        redirect("torchrand.override", forward, "has_torch_function", _apart_from_overrides)
