"""The private names of torch that eager code reads. tests/project/test_private.py watches each one.

Each is looked up with the feature that needs it, which is what an error names if it is gone.
A few have a public wrapper, which would slow every small draw or import Dynamo. Each says so.
"""

from __future__ import annotations

import ctypes
import types
from typing import TYPE_CHECKING, Any

import torch
import torch.autograd.forward_ad as forward_ad

from .._types import Decorated
from .lookup import Missing, find, needs, require, unsupported

if TYPE_CHECKING:
    from torch._functorch.pyfunctorch import VmapInterpreter
    from torch._ops import OpOverload as OpOverload
    from torch.distributed.tensor import Placement
    from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode


def at_trace_time(function: Decorated) -> Decorated:
    """torch.compiler.assume_constant_result, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# What every draw asks.

_DRAWS = "drawing"
transforming = find(_DRAWS, "torch._C:_are_functorch_transforms_active")
# Whether a tensor is anything but plain memory, or a dispatch mode is watching.
is_special = find(_DRAWS, "torch._C:_dispatch_isTensorSubclassLike")
dispatch_modes = find(_DRAWS, "torch._C:_len_torch_dispatch_stack")
in_function_mode = find(_DRAWS, "torch._C:_is_torch_function_mode_enabled")
no_function_modes = find("the default source", "torch._C:DisableTorchFunction")
default_tensor_device = find(_DRAWS, "torch._C:_get_default_device")  # of the default tensor type
# It is off inside an autograd Function's forward, and in inference mode.
is_forward_grad_enabled = find(_DRAWS, "torch._C:_is_fwd_grad_enabled")
# For the entry: torch.jit.is_tracing and torch.autograd.graph.increment_version without their
# Python frames.
jit_tracing = find(_DRAWS, "torch._C:_is_tracing")
increment_version = find("drawing in place", "torch._C:_increment_version")
# torch.empty_strided without the parser and the dispatcher, which take two thirds of its time. If
# this raises, the entry declines, and Python allocates.
empty_strided_on_cpu = find(_DRAWS, "torch._C:_dynamo.guards._empty_strided_cpu")
# The same allocator, for the current GPU.
empty_strided_on_gpu = find(_DRAWS, "torch._C:_dynamo.guards._empty_strided_cuda")
# torch.cuda.current_device without its Python frames. A torch without CUDA does not have it.
current_gpu = find(_DRAWS, "torch._C:_cuda_getDevice")


def _holder(module: object, name: str, when_watching: object) -> object:
    """The module, or if it lacks `name` a stand-in that makes the entry decline every call."""
    return module if hasattr(module, name) else types.SimpleNamespace(**{name: when_watching})


# What the entry asks to learn whether a call is watched: four functions and two attributes.
WATCHERS = in_function_mode, dispatch_modes, transforming, jit_tracing
IS_PROFILING, FORWARD_LEVEL = "_is_profiler_enabled", "_current_level"
PROFILER = _holder(torch.autograd.profiler, IS_PROFILING, True)
FORWARD_MODE = _holder(forward_ad, FORWARD_LEVEL, 0)


@needs(_DRAWS, "torch.autograd.forward_ad:_current_level")
def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


# Gradients.

_GRADIENTS = "the gradient of a draw"
below_autograd = find(_GRADIENTS, "torch._C:_AutoDispatchBelowAutograd")
forward_grad = find("forward mode", "torch.autograd.forward_ad:_set_fwd_grad_enabled")
backward_id = find("a Generator", "torch._C:_current_graph_task_id")  # -1 outside a backward pass
current_node = find("drawing during backward", "torch._C:_current_autograd_node")
saved_tensor_hooks = find(
    "the gradient of a shuffle", "torch._C:_autograd._top_saved_tensors_default_hooks"
)
keeps_graph = find(
    "the gradient of a large softmax", "torch._C:_autograd._get_current_graph_task_keep_graph"
)
_Base: Any = find(_GRADIENTS, "torch.autograd.function:_SingleLevelFunction")
if isinstance(_Base, Missing):
    _Base = type("_Base", (), {"apply": _Base})


def node_number() -> int:
    """The sequence number of the node that backward is running, or -1."""
    node = current_node()
    return -1 if node is None else node._sequence_nr()


class SingleLevelFunction(_Base):
    """An autograd Function for one level of torch.func, as a kernel at the Autograd key must be."""

    _compiled_autograd_key = staticmethod(
        find("compiled autograd", "torch.autograd:Function._compiled_autograd_key")
    )

    @classmethod
    def call_backward_directly(cls) -> None:
        """Skips the wrapper that looks `backward` up at each call, at a twentieth of a dropout.

        It also skips the `__init__` by which checkpoints.py learns of other Functions.
        """
        if hasattr(cls, "_backward_cls"):
            cls._backward_cls.__init__ = object.__init__
            cls._backward_cls.apply = cls.backward


def has_custom_collators() -> bool:
    """Whether anyone has added to the table by which `default_collate` picks a type's function."""
    module = "torch.utils.data._utils.collate"
    table = require("the loader", f"{module}:default_collate_fn_map")
    return any(getattr(each, "__module__", None) != module for each in table.values())


# Tensors.

# Below autograd, a lazy tensor has no storage, and asking for one crashes.
has_storage = find(_DRAWS, "torch._C:_has_storage")
_is_functional = find(_DRAWS, "torch:_is_functional_tensor")
_from_functional = find(_DRAWS, "torch:_from_functional_tensor")


def copyable_into(target: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Beside lazy tensors, functionalisation wraps an operator's results for the CPU too."""
    is_wrapped_alone = _is_functional(result) and not _is_functional(target)
    return _from_functional(result) if is_wrapped_alone else result


def bytes_of(tensor: torch.Tensor) -> bytes:
    """The memory of a contiguous CPU tensor, read with no operator that a mode could see."""
    with no_function_modes():
        return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def has_no_handler(tensor: torch.Tensor) -> bool:
    """Whether aten's operators reach their kernels for it, and not a subclass's own code."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def storage_address(tensor: Any) -> int:
    """Where this rank's memory for it begins, which its views share, or 0 if it has none."""
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    has_memory = has_no_handler(local) and has_storage(local) and not _is_functional(local)
    return local.untyped_storage().data_ptr() if has_memory else 0


@needs("forward mode", "torch:Tensor._is_zerotensor")
def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is one of forward mode's zero tangents, which have no memory."""
    return tensor._is_zerotensor()


@needs("drawing in place", "torch:Tensor._base")
def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


@needs(
    "drawing in place",
    "torch._C:_autograd._get_creation_meta",
    "torch._C:_autograd.CreationMeta.DEFAULT",
)
def is_protected_view(tensor: torch.Tensor) -> bool:
    """Whether it is a view that autograd cannot follow through a write, as a result of chunk is."""
    autograd = torch._C._autograd
    return (
        base_of(tensor) is not tensor
        and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT
    )


@needs("the gradient of a draw with a very large batch of keys", "torch:Tensor._version")
def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def _of_jagged(jagged: torch.Tensor, name: str) -> Any:
    if not hasattr(jagged, name):
        raise unsupported("drawing on a jagged tensor", f"one has no {name}")
    return getattr(jagged, name)


def ragged_dim(jagged: torch.Tensor) -> int:
    return _of_jagged(jagged, "_ragged_idx")


def known_lengths(jagged: torch.Tensor) -> dict[str, Any]:
    """A jagged tensor's least and greatest length, if it has them cached. Attention needs both."""
    return {name: _of_jagged(jagged, f"_maybe_{name}") for name in ("min_seqlen", "max_seqlen")}


def sharding_split(placement: Placement) -> int:
    """FSDP2's strided shard splits what the later mesh dimensions leave: into how many, or 1."""
    if placement.is_replicate() or type(placement) is torch.distributed.tensor.Shard:
        return 1
    if not hasattr(placement, "split_factor"):
        kind = type(placement).__name__
        raise unsupported(f"drawing on a DTensor placed by {kind}", "that has no split_factor")
    return placement.split_factor


@needs("replaying a torch.Generator", "torch:Generator._cdata")
def address_of(generator: torch.Generator) -> int:
    return generator._cdata  # type: ignore[attr-defined]


# Operators.

# The derivative of a standard gamma's quantile by its concentration, approximately.
standard_gamma_grad = find("the gradient by a concentration", "torch:_standard_gamma_grad")
# A RuntimeError on the CPU; on CUDA a device assertion, with no synchronisation.
assert_async = find("choosing classes on a GPU", "torch:_assert_async")
unchecked_index = find("compiling a draw on a GPU", "torch:ops.aten._unsafe_index")
# It gives 0, not NaN, for a row that is all masked.
safe_softmax = find("serving attention", "torch:ops.aten._safe_softmax")

# torch.func.

_FUNC = "drawing under torch.func"
single_level = find(_FUNC, "torch._functorch.utils:enable_single_level_autograd_function")
outside_transforms = find(_FUNC, "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
no_transforms = find("a Generator under torch.func or on a GPU", "torch._C:_DisableFuncTorch")
_levels = find(_FUNC, "torch._functorch.pyfunctorch:retrieve_all_functorch_interpreters")
_unwrap_for_grad = find(_FUNC, "torch._C:_functorch._unwrap_for_grad")


@at_trace_time
def _transform_depth() -> int:
    return len(_levels()) if transforming() else 0


def _vmaps() -> list[VmapInterpreter]:
    vmap = require(_FUNC, "torch._functorch.pyfunctorch:VmapInterpreter")
    return [level for level in _levels() if isinstance(level, vmap)]


@at_trace_time
def is_mapping() -> bool:
    return bool(_vmaps())


@at_trace_time
def vmap_forbids_randomness() -> bool:
    """Whether this is inside a vmap with randomness="error", as in torch.func.hessian."""
    return any(level.randomness() == "error" for level in _vmaps())


def innermost(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that holds the memory of one that torch.func has wrapped, with all its rows."""
    return torch.func.debug_unwrap(tensor) if is_special(tensor) else tensor


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that is not batched, without the wrappers of torch.func's derivatives."""
    for level in range(_transform_depth(), 0, -1):
        tensor = _unwrap_for_grad(tensor, level)
    return tensor


# Modes and tracers.

no_dispatch_modes = find("a Generator", "torch.utils._python_dispatch:_disable_current_modes")
function_modes = find("torchrand.override", "torch.overrides:_get_current_function_mode_stack")


@at_trace_time
def exporting() -> bool:
    """Whether torch.export is running. If Dynamo 2.11 traced this, it would always say so."""
    return torch.compiler.is_exporting()


def fx_tracing() -> bool:
    """Whether make_fx is recording."""
    return dispatch_modes() > 0 and proxy_mode() is not None


def proxy_mode() -> ProxyTorchDispatchMode | None:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # which is slow to import

    return get_proxy_mode()
