"""What the Python stack says about a call: whose line made it, and which part of torch ran that."""

import inspect
import os
import sys
from collections.abc import Iterator
from types import FrameType

import torch

# Code that torch generates has no module, and a name in angle brackets or in torch's own folder.
_GENERATED = "<", os.path.join(os.path.dirname(torch.__file__), "")
_OPERATORS = "torch._ops"
_GRAPHS_CALLERS = _OPERATORS, "torch._inductor"
_CONTROL_FLOW = "cond", "switch", "while_loop", "map", "scan", "associative_scan"


def outwards() -> Iterator[FrameType]:
    """The stack's frames, from the caller's outwards."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def is_users(frame: FrameType) -> bool:
    """Whether it is outside torch, torchrand and the code that torch's compiler generates."""
    module = module_of(frame)
    if not module:
        return not frame.f_code.co_filename.startswith(_GENERATED)
    return module.partition(".")[0] not in ("torch", "torchrand")


def users_place() -> str:
    """The "file:line" of the first frame that is the user's."""
    frame = next(filter(is_users, outwards()), None)
    return "<torch>:0" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def in_compiled_graph() -> bool:
    """Whether a graph that AOTAutograd made is calling one of aten's operators.

    The user's code and other libraries' operators may run below such a graph, and do not count.
    """
    for frame in outwards():
        module = module_of(frame)
        if module.startswith("torch._functorch._aot_autograd"):
            return True
        if is_users(frame) or module == "torch.utils.checkpoint":
            return False
        if module == _OPERATORS and _namespace_of(frame) not in ("aten", "prims", "higher_order"):
            return False
    return False


def _namespace_of(frame: FrameType) -> str:
    """The namespace of the operator whose method this frame runs."""
    return getattr(frame.f_locals.get("self"), "namespace", "aten")


def control_flow_in_backward() -> str | None:
    """The name of torch.cond, or of one like it, if that is tracing its function for backward."""
    for frame in outwards():
        package, _, name = module_of(frame).rpartition(".")
        is_backward = frame.f_code.co_name in ("backward", "create_fw_bw_graph")
        if is_backward and package == "torch._higher_order_ops" and name in _CONTROL_FLOW:
            return name
    return None


def may_be_graph(depth: int) -> bool:
    """A quick test of whether a graph made the call whose frame is `depth` above the caller's.

    A graph calls through torch.ops, or from a wrapper in C++ that inductor's own code runs.
    """
    try:
        return sys._getframe(depth + 1).f_globals.get("__name__", "").startswith(_GRAPHS_CALLERS)
    except ValueError:  # as in a thread that C++ has started
        return False
