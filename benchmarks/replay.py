"""What replaying adds to a draw, in microseconds: `make bench-replay`.

Each figure is a chain of dropouts in a checkpoint, less the same chain from a key, which nothing
follows, and less what its source costs over a key outside any checkpoint. A checkpoint makes each
draw twice, and a figure is the mean of the two.
"""

import contextlib
import operator
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness.results import Table
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import torchrand as tr

DRAWS, TURNS = 50, 60
Layer = Callable[[Tensor], Tensor]


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Layer, x: Tensor) -> Tensor:
        ctx.function, ctx.x, ctx.state = function, x, torch.get_rng_state()
        return function(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x = ctx.x.detach().requires_grad_()
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.set_rng_state(ctx.state)
            y = ctx.function(x)
        return None, *torch.autograd.grad(y, x, grads)


def twice(function: Layer, x: Tensor) -> Tensor:
    """The work of a checkpoint, with none."""
    with torch.no_grad():
        function(x)
    return function(x)


CHECKPOINTS: dict[str, Callable[[Layer, Tensor], Tensor]] = {
    "none": twice,
    "torch's checkpoint": partial(checkpoint, use_reentrant=True),
    "another Function": Recompute.apply,
}
SOURCES: dict[str, tuple[Callable[[], Any], dict[str, Any]]] = {
    "key": (contextlib.nullcontext, {"key": tr.key(0)}),
    "torch's seed": (contextlib.nullcontext, {}),
    "Generator": (contextlib.nullcontext, {"generator": tr.Generator(0)}),
    "torch.Generator": (contextlib.nullcontext, {"generator": torch.Generator()}),
    "per_sample": (partial(tr.per_sample, tr.key(0), range(8)), {}),
}


def step(around: str, source: str) -> float:
    context, given = SOURCES[source]

    def chain(x: Tensor) -> Tensor:
        for _ in range(DRAWS):
            x = tr.dropout(x, 0.01, **given)
        return x

    x, start = torch.ones(8, 128, requires_grad=True), time.perf_counter()
    with context():
        y = CHECKPOINTS[around](chain, x)
    y.sum().backward()
    return (time.perf_counter() - start) / (2 * DRAWS) * 1e6


def main() -> None:
    torch.set_num_threads(1)
    cases = [(around, source) for around in CHECKPOINTS for source in SOURCES]
    turns = [[step(*case) for case in cases] for _ in range(TURNS)]
    best = dict(zip(cases, map(min, zip(*turns, strict=True)), strict=True))
    sources = [source for source in SOURCES if source != "key"]
    table = Table("Replay", "µs added inside", *sources, judged=sources, ratios=())
    for around in [around for around in CHECKPOINTS if around != "none"]:
        over_key = [best[around, source] - best[around, "key"] for source in sources]
        outside = [best["none", source] - best["none", "key"] for source in sources]
        table.add(around, *map(operator.sub, over_key, outside))


if __name__ == "__main__":
    main()
