"""Keeps the draws of a graph that inductor compiles in the program's order."""

from __future__ import annotations

import functools
import itertools
import math
from typing import TYPE_CHECKING, Any

import torch

from .compiler import is_seeded
from .lookup import require, unsupported
from .patches import Patch, applies

if TYPE_CHECKING:
    from torch._inductor.scheduler import BaseSchedulerNode

_FEATURE = "compiling a draw from the default source"


def _operators_of(step: BaseSchedulerNode) -> tuple[object, ...]:
    """What it may call, directly or through a wrapper that saves a generator's state."""
    return getattr(step.node, "op_overload", None), *getattr(step.node, "constant_args", ())


def _is_uncaptured(step: BaseSchedulerNode) -> bool:
    tags = getattr(_operators_of(step)[0], "tags", ())
    return not step.is_gpu() or torch.Tag.cudagraph_unsafe in tags


@applies(Patch.INDUCTOR_KEY_ORDER)
def keep_order_in_inductor(*operators: object) -> None:
    """Inductor reorders calls as it fuses, side effects or not. These keep their order.

    So do stock's draws in the same graph, since both move one generator.
    """
    scheduler = require(_FEATURE, "torch._inductor.scheduler:Scheduler")
    # The first comes before any pass that fuses or reorders, and the second after the last.
    relate = require(_FEATURE, "torch._inductor.scheduler:Scheduler.compute_ancestors")
    finish = require(_FEATURE, "torch._inductor.scheduler:Scheduler.compute_last_usage")
    emit = require(_FEATURE, "torch._inductor.scheduler:Scheduler.codegen")
    dependency = require(_FEATURE, "torch._inductor.dependencies:WeakDep")
    state = require(_FEATURE, "torch._inductor.virtualized:V")

    def is_ours(step: BaseSchedulerNode) -> bool:
        return any(each is operator for each in _operators_of(step) for operator in operators)

    def draws(self: Any) -> list[Any]:
        if not any(map(is_ours, self.nodes)):
            return []
        return [x for x in self.nodes if is_ours(x) or any(map(is_seeded, _operators_of(x)))]

    @functools.wraps(relate)
    def chained(self: Any) -> None:
        """Makes each draw depend on the one before."""
        self.torchrand_draws = steps = draws(self)
        for earlier, later in itertools.pairwise(steps):
            buffers = [next(iter(step.get_buffer_names())) for step in (earlier, later)]
            later.add_fake_dep(dependency(*buffers, is_fake=True))
        relate(self)

    def ours_first(self: Any) -> None:
        """Moves our first calls that no CUDA graph can hold to the front, where they cut none."""
        leading = [x for x in itertools.takewhile(is_ours, draws(self)) if _is_uncaptured(x)]
        needed = {name for step in leading for name in (step.get_name(), *step.ancestors)}
        self.nodes.sort(
            key=lambda step: (
                step.min_order if needed.intersection(step.get_operation_names()) else math.inf
            )
        )
        finish(self)

    def proved(self: Any) -> object:
        """Refuses to emit a graph whose draws `chained` did not find, or that were moved."""
        if any(node.target in operators for node in state.graph.graph.nodes):
            ordered = list(filter(is_ours, getattr(self, "torchrand_draws", [])))
            if not ordered or ordered != list(filter(is_ours, self.nodes)):
                raise unsupported(_FEATURE, "inductor's schedule cannot be kept in order")
        return emit(self)

    scheduler.compute_ancestors, scheduler.compute_last_usage = chained, ours_first
    scheduler.codegen = proved
