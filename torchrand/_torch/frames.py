"""What the Python stack says about a call: whose line made it, and which part of torch ran that."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType


def outwards() -> Iterator[FrameType]:
    """The frames from the caller's on."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def is_users(frame: FrameType) -> bool:
    """Whether it is outside torch, torchrand and the code that torch's compiler generates."""
    module = module_of(frame)
    if not module:
        return not frame.f_code.co_filename.startswith("<")
    return module.partition(".")[0] not in ("torch", "torchrand")


def users_place() -> str:
    """The "file:line" of the first frame that is the user's."""
    frame = next(filter(is_users, outwards()), None)
    return "<torch>:0" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def in_data_parallel() -> bool:
    """Whether this thread runs one of nn.DataParallel's replicas."""
    return any(module_of(frame) == "torch.nn.parallel.parallel_apply" for frame in outwards())


def in_compiled_graph() -> bool:
    """Whether the caller is a graph that AOTAutograd made, and not the user's code below one."""
    for frame in outwards():
        if module_of(frame).startswith("torch._functorch._aot_autograd"):
            return True
        if is_users(frame) or module_of(frame) == "torch.utils.checkpoint":
            break
    return False
