"""The torchrand namespace of operators, and the simple ways of adding to it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._kernels.native import entry
from .._torch import compiler
from .._types import Function

if TYPE_CHECKING:
    from .._torch.private import OpOverload

library = torch.library.Library("torchrand", "DEF")
ops = torch.ops.torchrand

WINDOW = "SymInt[]? window_shape=None, SymInt[]? window_start=None"


def declare(name: str, arguments: str, returns: str) -> OpOverload:
    """Adds the schema of an operator that draws, and returns its overload."""
    library.define(f"{name}({arguments}) -> {returns}", tags=[torch.Tag.pt2_compliant_tag])
    packet, _, overload = name.partition(".")
    return getattr(getattr(ops, packet), overload or "default")


def define_composite(name: str, arguments: str, function: Callable[..., Tensor]) -> None:
    """An operator made of others, whose rules it inherits. `function` is called by keyword."""
    names = re.findall(r"(\w+)(?:=[^,]*)?(?:,|$)", arguments)

    def kernel(*args: object) -> Tensor:  # the dispatcher leaves out trailing defaults
        return function(**dict(zip(names, args, strict=False)))

    declare(name, arguments, "Tensor")
    library.impl(name, kernel, "CompositeImplicitAutograd")
    library.impl(name, kernel, "FuncTorchBatchedDecomposition")


def define_opaque(
    schema: str, kernel: Function, fake: Function, *tags: torch.Tag, keep: bool = False
) -> OpOverload:
    """An operator that the compiler cannot see into. With `keep`, it never drops an unused call."""
    name = library.define(schema, tags=tags)
    overload = getattr(ops, name).default
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(overload, fake, lib=library)
    if keep:
        torch.fx.node.has_side_effect(overload)
    return overload


def define_side_effect(schema: str, kernel: Callable[..., None]) -> OpOverload:
    """An operator with no result, which the compiler keeps."""
    overload: OpOverload = define_opaque(
        f"{schema} -> ()", kernel, lambda *_: compiler.count_no_memory_for(overload), keep=True
    )
    return overload


def is_unwatched() -> bool:
    """Whether no compiler, mode or profiler would see a call that went through the dispatcher."""
    return not (torch.compiler.is_dynamo_compiling() or entry.is_watched())
