"""The private names of torch that serving stock's calls needs."""

import functools
import multiprocessing
import types
from collections.abc import Collection
from typing import Any

import torch

from .._types import Decorated, Function
from . import private
from .compiler import is_tracing
from .lookup import find, needs, require, unsupported

_ENABLE = "torchrand.enable"

# What torch.distributions calls.
standard_gamma = find("serving Gamma", "torch:_standard_gamma")
sample_dirichlet = find("serving Dirichlet", "torch:_sample_dirichlet")

# The operators that draw inside their kernels, each with the place of its dropout's rate. Every
# fused attention on a GPU ends in one of the first three.
HIDDEN_KERNELS = {
    "_flash_attention_forward": 7,
    "_efficient_attention_forward": 8,
    "_cudnn_attention_forward": 9,
    "_fused_dropout": 1,
    "_cudnn_init_dropout_state": 0,  # which a GPU's recurrent layers call
}
# A function mode does not see inside a call, so it must know those kernels' callers too.
HIDDEN_CALLS = HIDDEN_KERNELS | {
    "_scaled_dot_product_flash_attention": 3,
    "_scaled_dot_product_efficient_attention": 5,
    "_scaled_dot_product_cudnn_attention": 5,
    "_scaled_dot_product_attention_math": 4,
}


def spellings(operator: str) -> list[Function]:
    """The objects by which Python can call one of aten's operators, if this torch has it."""
    packet = getattr(torch.ops.aten, operator, None)
    found = packet, getattr(packet, "default", None), getattr(torch, operator, None)
    return [each for each in found if each is not None]


@functools.lru_cache(maxsize=16)
def has_own_kernels(generator: torch.Generator) -> bool:
    """Whether an extension's kernels draw for it, as they do for Opacus's secure generator.

    No attribute shows that. But such a generator sends every call to the dispatch key
    CustomRNGKeyId, where an operator that no extension implements then fails.
    """
    try:
        with private.no_function_modes(), private.no_dispatch_modes(), private.no_transforms():
            sample_dirichlet(torch.ones(0, 1, dtype=torch.float32, device="cpu"), generator)
    except RuntimeError as error:
        return "CustomRNGKeyId" in str(error)
    return False


# Whether a meta kernel is running for a fake tensor, and not for a tensor that is really meta.
is_in_fake_kernel = find(_ENABLE, "torch._C:_meta_in_tls_dispatch_include")


def is_eager_aten_call(function: object) -> bool:
    """Whether it is one of torch.ops.aten, and Dynamo is not tracing it."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return getattr(function, "__module__", None) == torch.ops.aten.rand.__module__


def key_of_device(device_type: str) -> str:
    return require(_ENABLE, "torch._C:_dispatch_key_for_device")(device_type)


@needs(
    _ENABLE,
    "torch._subclasses.fake_tensor:FakeTensor",
    "torch._subclasses.functional_tensor:FunctionalTensor",
)
def is_traced_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is one of the subclasses with which the compiler traces a plain tensor."""
    kinds = torch._subclasses
    return isinstance(tensor, kinds.FakeTensor | kinds.functional_tensor.FunctionalTensor)


@functools.cache
def _skip_code(code: types.CodeType, for_callees: str) -> None:
    actions = require(_ENABLE, "torch._C:_dynamo.eval_frame._FrameAction")
    make = require(_ENABLE, "torch._C:_dynamo.eval_frame._FrameExecStrategy")
    strategy = make(actions.SKIP, getattr(actions, for_callees))
    require(_ENABLE, "torch._C:_dynamo.eval_frame.set_code_exec_strategy")(code, strategy)


def hidden_from_dynamo(function: Decorated) -> Decorated:
    """Keeps Dynamo from compiling a function, or what it calls, when it runs at a graph break.

    torch.compiler.disable would import Dynamo, and add to the cost of every call.
    """
    _skip_code.__wrapped__(function.__code__, "SKIP")
    return function


def skipped_by_dynamo(function: Decorated) -> Decorated:
    """As `hidden_from_dynamo`, for a wrapper of the user's code, which may still be compiled."""
    _skip_code(function.__code__, "DEFAULT")
    return function


def _of_operator(operator: str, attribute: str) -> Any:
    overload = operator if "." in operator else f"{operator}.default"
    return require(_ENABLE, f"torch:ops.aten.{overload}.{attribute}")


def python_meta_kernel(operator: str) -> Function | None:
    """The function that torch registered as this operator's meta kernel, if there is one."""
    return _of_operator(operator, "py_kernels").get(torch.DispatchKey.Meta)


def as_the_compiler_would(operator: str, kernel: Function) -> Function:
    """Stock's kernel of a composite. The compiler would trace its steps in Python, if it has any.

    A kernel of ours at autograd's key hides those steps, and C++'s give other values.
    """
    in_python = _of_operator(operator, "py_kernels")

    def call(*args: object) -> object:
        steps = is_tracing() and in_python.get(torch.DispatchKey.CompositeImplicitAutograd)
        return steps(*args[1:]) if steps else kernel(*args)  # which takes a key set first

    return call


def forget_routes(operators: Collection[str]) -> None:
    """The compiler remembers where each operator had a kernel, which is wrong once ours have gone.

    It would then trace stock's dropout with no gradient.
    """
    for operator in operators:
        _of_operator(operator, "_dispatch_cache").clear()


def is_composite(operator: str) -> bool:
    has_kernel_at = _of_operator(operator, "has_kernel_for_dispatch_key")
    return has_kernel_at(torch.DispatchKey.CompositeImplicitAutograd)


def inherited_settings() -> dict[str, object]:
    """A dict that multiprocessing gives to each process that it starts, by pickle if it spawns."""
    settings = getattr(multiprocessing.current_process(), "_config", None)
    if not isinstance(settings, dict):
        raise unsupported(_ENABLE, "multiprocessing has no settings for its children")
    return settings
