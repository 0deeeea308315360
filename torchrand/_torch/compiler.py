"""What torchrand asks of torch's compiler, and the changes to it, each made when first needed."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.utils.checkpoint

from .._types import Function
from . import frames, private
from .lookup import find, needs, require, unsupported
from .patches import Patch, applies

DYNAMO = "torch._dynamo"
_COMPILING = "compiling a draw"
_tracing_context = find(_COMPILING, "torch._guards:TracingContext.try_get")


def is_compiler_at_work() -> bool:
    """Whether this thread is compiling. The compiler may then make real draws of its own."""
    return _tracing_context() is not None


def runs_compiled_graph() -> bool:
    """Whether the caller is a compiled graph that is being run, and not one being compiled."""
    return not is_compiler_at_work() and frames.in_compiled_graph()


def is_tracing() -> bool:
    """Whether this thread is tracing for the compiler. torch 2.11's is_compiling omits autograd."""
    return private.dispatch_modes() > 0 and is_compiler_at_work()


def is_compiling() -> bool:
    """Whether Dynamo, or any later stage of the compiler, is tracing this call."""
    return torch.compiler.is_compiling() or is_tracing()


@needs("torchrand.override in compiled code", "torch._ops:HigherOrderOperator")
def is_traced_region(function: object) -> bool:
    """Whether it is a checkpoint, cond or the like, which Dynamo hands to a mode as one call."""
    return isinstance(function, torch._ops.HigherOrderOperator)


def is_seeded(operator: object) -> bool:
    """Whether it is an operator that may draw from one of torch's generators."""
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


@private.at_trace_time
def is_random_aten_call(function: Function) -> bool:
    """Whether it is one of torch.ops.aten that may draw, with or without its overload."""
    if getattr(function, "__module__", None) != torch.ops.aten.rand.__module__:
        return False
    names = function.overloads() if hasattr(function, "overloads") else []
    overloads = [getattr(function, name) for name in names] or [function]
    return any(map(is_seeded, overloads))


def break_graph(reason: str) -> None:
    """Call it only while Dynamo is tracing, since torch._dynamo is not imported before that."""
    torch._dynamo.graph_break(reason)


def is_known(condition: Any) -> bool:
    """Whether a condition on sizes holds, or False if that depends on a tensor's values."""
    if not torch.compiler.is_dynamo_compiling() and type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # which is slow to import

    return guard_or_false(condition)


def is_about_an_unknown_size(error: Exception) -> bool:
    return type(error).__name__ == "GuardOnDataDependentSymNode"  # whose module is slow to import


# The type of the devices that have GPU kernels of ours. Tests name the CPU here, to run what is
# compiled for a GPU without one.
GPU = None if torch.version.hip else "cuda"


def is_gpu(device: torch.device) -> bool:
    return device.type == GPU


def memory_budget() -> float:
    """Below 1, backward may recompute what forward computed, and at 0 it recomputes all of it."""
    return require(_COMPILING, "torch._functorch.config:activation_memory_budget")


def _tags_of_last(operator: object) -> dict[str, object]:
    """The tags of the operator's call that was last traced below Dynamo, if any was."""
    mode = private.proxy_mode()
    nodes = () if mode is None else reversed(mode.tracer.graph.nodes)
    return next((node.meta for node in nodes if node.target is operator), {})


_RECOMPUTE, _SIDE, _IN_BACKWARD = "recompute", "partitioner_tag", "must_be_in_backward"
_Policy = torch.utils.checkpoint.CheckpointPolicy


def _prove_tag(question: Function, name: str, value: object) -> None:
    """The partitioner's `question` must hold of a node with this tag, and not of one without."""
    node = torch.fx.Graph().call_function(torch.ops.aten.alias.default)
    before = question(node)
    node.meta[name] = value
    if before or not question(node):
        raise unsupported(_COMPILING, f"the partitioner does not read a node's {name}")


@applies(Patch.RECOMPUTE_TAG)
def _prove_recompute_tag() -> None:
    question = require(_COMPILING, "torch._functorch.partitioners:must_recompute")
    _prove_tag(question, _RECOMPUTE, _Policy.PREFER_RECOMPUTE)


@applies(Patch.BACKWARD_TAG)
def _prove_backward_tag() -> None:
    question = require(_COMPILING, "torch._functorch.partitioners:_must_be_in_backward")
    _prove_tag(question, _SIDE, _IN_BACKWARD)


_BUDGET, _LEAST_BUDGET = "memory_budget", 1e-9


@applies(Patch.LEAST_BUDGET)
def _prove_budget_tag() -> None:
    partition = require(
        _COMPILING, "torch._functorch.partitioners:min_cut_rematerialization_partition"
    )
    if _BUDGET not in partition.__code__.co_consts:
        raise unsupported(_COMPILING, f"the partitioner does not read a node's {_BUDGET}")


def tag_traced_calls(library: torch.library.Library, operator: private.OpOverload) -> None:
    """Keeps a call in forward from being made again in backward, even for a checkpoint.

    It also keeps a call in backward from being moved to forward, as one with no gradient would be.
    """
    key = "PythonTLSSnapshot"  # which only traced calls pass, before anything else
    onward = torch.library.get_kernel(operator, key).call_boxed

    def kernel(keys: torch.DispatchKeySet, *args: object) -> object:
        result, mode = onward(keys, *args), private.proxy_mode()
        if mode is not None:
            tags = _tags_of_last(operator)
            # Once forward has been traced, every node so far is tagged with its side.
            is_past_forward = _SIDE in next(iter(mode.tracer.graph.nodes)).meta
            if is_past_forward and tags.get(_SIDE, "is_backward") == "is_backward":
                _prove_backward_tag()
                tags[_SIDE] = _IN_BACKWARD
            else:
                _prove_recompute_tag()
                tags[_RECOMPUTE] = _Policy.MUST_SAVE
                if memory_budget() == 0:
                    _prove_budget_tag()
                    tags[_BUDGET] = _LEAST_BUDGET
        return result

    library.impl(operator, kernel, key, with_keyset=True)


@functools.cache
def prove_trace_time() -> None:
    """Checks that private.at_trace_time still marks a function as Dynamo's own decorator does."""
    ours, theirs = private.at_trace_time, torch.compiler.assume_constant_result
    if not vars(theirs(lambda: None)).items() <= vars(ours(lambda: None)).items():
        raise unsupported(_COMPILING, "assume_constant_result marks a function in another way")


@applies(Patch.PARTITIONER_SIZES)
def _count_no_memory_for(operator: object) -> None:
    module: Any = importlib.import_module("torch._functorch.partitioners")
    size_of = module._size_of
    module._size_of = lambda node: 0 if node.target is operator else size_of(node)


def count_no_memory_for(operator: object) -> None:
    """Under a memory budget, torch 2.11 fails on the size of an operator that has no result."""
    if torch.__version__ < (2, 13):  # type: ignore[operator]
        _count_no_memory_for(operator)


@applies(Patch.DYNAMO_MODES)
def show_modes_under_dynamo(functions: frozenset[Function]) -> None:
    """Dynamo passes some calls, such as torch.rand_like, by a mode that eager would ask."""
    feature = "torchrand.override"
    shown = require(feature, "torch._dynamo.variables.torch:get_overridable_functions")
    shown().update(functions)
    if not shown().issuperset(functions):
        raise unsupported(feature, "Dynamo's set of overridable functions cannot be added to")


def traceable_checks(scope: Mapping[str, Function]) -> dict[str, Function]:
    """Replaces a check in multi_head_attention_forward whose message Dynamo cannot trace."""
    name = "_check_key_padding_mask"

    def check(mask: torch.Tensor, length: int, batch: int) -> None:
        if mask.shape != (batch, length):
            scope[name](mask, length, batch)

    return {name: check}


def tag_caches(tag: str) -> Callable[[], None]:
    """Adds to the keys of the compiler's caches on disk. Returns a function that undoes it.

    The setting is forced, since an assignment would reach this thread alone.
    """
    feature, config = "torchrand.enable", importlib.import_module("torch.compiler.config")
    setting = require(feature, "torch.compiler.config:_config")["cache_key_tag"]
    before, tagged = getattr(setting, "env_value_force", None), config.cache_key_tag + tag
    setting.env_value_force = tagged
    if config.cache_key_tag != tagged:
        raise unsupported(feature, "the compiler's cache_key_tag cannot be forced")
    return lambda: setattr(setting, "env_value_force", before)


def forget_compiled_code() -> None:
    """Resets torch.compile. If Dynamo has not been imported, nothing was compiled."""
    if DYNAMO in sys.modules:
        torch.compiler.reset()
