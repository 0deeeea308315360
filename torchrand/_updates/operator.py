"""An operator that writes into lists of tensors."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._arguments.memory import check_apart, check_disjoint, check_traced_disjoint
from .._arguments.tensors import PLAIN_TYPES
from .._operators.library import define_opaque, is_unwatched, library
from .._torch import private
from .._types import Args


def are_direct(*lists: Iterable[object]) -> bool:
    """Whether nothing could tell that the dispatcher was skipped, which is slow with long lists."""
    return is_unwatched() and set(map(type, itertools.chain(*lists))) <= set(PLAIN_TYPES)


def define_update(
    name: str, arguments: str, kernel: Callable[..., None], function: str
) -> private.OpOverload:
    """Autograd ignores the writes, as it does torch.nn.init's. Errors name `function`."""
    written = [i for i, text in enumerate(arguments.split(",")) if "!" in text]

    def targets(args: Args) -> list[Tensor]:
        return [x for i in written for x in args[i]]

    def on_copies(*args: Any) -> list[Tensor]:
        originals = [x for x in targets(args) if not x.is_meta]
        for x in originals:
            check_apart(function, x, [])
        check_disjoint(function, originals, [])  # or one's result would overwrite another's
        own = [[x.clone() for x in arg] if i in written else arg for i, arg in enumerate(args)]
        kernel(*own)
        return targets(tuple(own))

    def allocate(*args: Any) -> list[Tensor]:
        return [torch.empty_like(x) for x in targets(args)]

    def traced(*args: object) -> None:
        check_traced_disjoint(function, targets(args))

    unaliased = re.sub(r"\(\w!\)", "", arguments)
    pure = define_opaque(f"_{name.rstrip('_')}({unaliased}) -> Tensor[]", on_copies, allocate)
    overload = define_opaque(f"{name}({arguments}) -> ()", kernel, traced)

    def functional(*args: object) -> None:
        """As for MutatingOperator: inductor could move a reader ahead of an opaque write."""
        for target, result in zip(targets(args), pure(*args), strict=True):
            target.copy_(private.copyable_into(target, result))

    def unrecorded(*args: object) -> None:
        with torch.no_grad(), private.below_autograd():
            overload(*args)

    library.impl(name, functional, "Functionalize")
    library.impl(name, unrecorded, "Autograd")
    return overload


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a whole model's update out of a compiled graph, which would copy every tensor."""
    return torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
