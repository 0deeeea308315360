"""The torchrand namespace of operators, and the simple ways of adding to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._torch import compiler

library = torch.library.Library("torchrand", "DEF")
ops = torch.ops.torchrand

WINDOW = "SymInt[]? window_shape=None, SymInt[]? window_start=None"


def declare(name: str, arguments: str, returns: str) -> Any:
    """Adds the schema of an operator that draws, and returns its overload."""
    library.define(f"{name}({arguments}) -> {returns}", tags=[torch.Tag.pt2_compliant_tag])
    packet, _, overload = name.partition(".")
    return getattr(getattr(ops, packet), overload or "default")


def define_composite(name: str, arguments: str, function: Callable[..., Tensor]) -> Any:
    """An operator made of others, whose rules it inherits."""
    overload = declare(name, arguments, "Tensor")
    library.impl(name, function, "CompositeImplicitAutograd")
    library.impl(name, function, "FuncTorchBatchedDecomposition")
    return overload


def define_opaque(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *tags: Any,
    keep: bool = False,
) -> Any:
    """An operator that the compiler cannot see into. With `keep`, it never drops an unused call."""
    name = library.define(schema, tags=tags)
    overload = getattr(ops, name).default
    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(overload, fake, lib=library)
    if keep:
        torch.fx.node.has_side_effect(overload)
    return overload


def define_side_effect(schema: str, kernel: Callable[..., None]) -> Any:
    """An operator with no result, which the compiler keeps."""
    overload: Any = define_opaque(
        f"{schema} -> ()", kernel, lambda *_: compiler.count_no_memory_for(overload), keep=True
    )
    return overload
