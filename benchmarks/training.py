"""The time and peak memory of a BERT training step on the GPU, beside stock: `make gpu-check`.

Each variant has its own process, since `enable` and the peak belong to a whole process. They all
compile at once, and are then timed in turns, one at a time.
"""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness.scorecard import Scorecard, scorecard
from harness.timing import best_times
from harness.worker import Failure, Worker, finish
from torch import Tensor
from workloads import bert

import torchrand as tr

Step = Callable[[], Tensor]

# The mode of torch.compile, if any, and whether the whole step is then captured by hand.
MODES: dict[str, tuple[str | None, bool]] = {
    "eager": (None, False),
    "compiled": ("default", False),
    "reduce-overhead": ("reduce-overhead", False),
    "captured": (None, True),
    "captured-compiled": ("default", True),
}
VARIANTS = {
    "enable": "tr.enable()",
    "layers": "tr.nn.Dropout",
    "generator": "tr.nn.Dropout with a GPU Generator",
}


def convert(variant: str, device: str) -> bert.MakeDropout:
    """Converts the program as a user would, and returns its dropout layer."""
    if variant == "enable":
        tr.enable()
    if variant == "generator":
        return partial(tr.nn.Dropout, generator=tr.Generator(0, device=device))
    return tr.nn.Dropout if variant == "layers" else torch.nn.Dropout


def make_step(variant: str, mode: str, batch: int, length: int, options: Any) -> Step:
    (compile_mode, by_hand), device = MODES[mode], options.device
    torch.manual_seed(0)
    dropout = convert(variant, device)
    with torch.device(device):
        model = bert.Bert(options.layers, options.width, length, dropout)
        tokens = torch.randint(bert.VOCABULARY, (batch, length))
        labels = torch.randint(bert.CLASSES, (batch,))
    capturable = by_hand and device == "cuda"
    optimiser = torch.optim.AdamW(model.parameters(), 2e-5, fused=True, capturable=capturable)
    forward = torch.compile(model, mode=compile_mode) if compile_mode else model

    def step() -> Tensor:
        if compile_mode == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device, torch.bfloat16, cache_enabled=not by_hand):
            loss = forward(tokens, labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step


def warmed_on_gpu(step: Step, by_hand: bool) -> tuple[Step, float]:
    """The step to time, and its peak memory in MiB.

    The peak leaves out the first step, whose autotuning takes memory. It includes the recording
    of any graph, since a replay allocates nothing.
    """
    stream = torch.cuda.Stream() if by_hand else torch.cuda.current_stream()
    finish()
    with torch.cuda.stream(stream):
        step()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            step()
    finish()
    ready = captured(step, stream) if by_hand else step
    return ready, torch.cuda.max_memory_allocated() / 2**20


def captured(step: Step, stream: torch.cuda.Stream) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay


class Trainer:
    """One variant's model, in its worker."""

    def prepare(self, variant: str, mode: str, batch: int, length: int, options: Any) -> Any:
        """Compiles and captures. Returns the peak memory, which is None on the CPU."""
        # A graph keeps no tensor alive, so the step that owns the model must outlive it.
        self._owner = self._step = make_step(variant, mode, batch, length, options)
        if options.device == "cpu":
            self._step()
            return None
        self._step, peak = warmed_on_gpu(self._step, by_hand=MODES[mode][1])
        return peak

    def time(self, turn: float) -> float:
        seconds = best_times({"step": self._step}, 1, turn, finish)["step"]
        if not math.isfinite(loss := float(self._step())):
            raise ArithmeticError(f"the loss is {loss}")
        return seconds

    def setbacks(self) -> str:
        """What the compiler gave up, which would explain a time."""
        counters = torch._dynamo.utils.counters
        counts = {
            "graph breaks": sum(counters["graph_break"].values()),
            "graphs not captured": counters["inductor"]["cudagraph_skips"],
        }
        return ", ".join(f"{name}: {count}" for name, count in counts.items() if count)


def report(mode: str, batch: int, length: int, card: Scorecard, options: Any) -> None:
    card.table(f"BERT, {mode}, {batch} sequences of {length}", "variant")
    workers = {variant: Worker(Trainer) for variant in ["stock", *options.variants]}

    def each(ask: Callable[[Worker], Any]) -> dict[str, Any]:
        """The answers of the variants that have not failed."""
        answers = {}
        for variant, worker in list(workers.items()):
            try:
                answers[variant] = ask(worker)
            except Failure as error:
                card.fail(VARIANTS.get(variant, variant), error)
                workers.pop(variant).close()
        return answers

    with contextlib.ExitStack() as stack:
        for variant, worker in workers.items():
            stack.callback(worker.close)
            worker.send("prepare", variant, mode, batch, length, options)
        peaks = each(lambda worker: worker.receive(options.limit))
        setbacks = each(lambda worker: worker.call("setbacks"))
        turns = [each(lambda w: w.call("time", options.turn)) for _ in range(options.rounds)]

    times = {variant: min(turn[variant] for turn in turns) * 1e3 for variant in workers}
    for variant in times:
        name = VARIANTS.get(variant, variant)
        # Stock's own row, or ours where stock failed, has a figure but no peer.
        peer = "stock" if variant != "stock" and "stock" in times else None
        card.row(f"{name}, ms", times[variant], times[peer] if peer else None)
        if peaks[variant] is not None:
            card.row(f"{name}, peak MiB", peaks[variant], peaks[peer] if peer else None)
        if setbacks[variant]:
            print(f"| {name}: {setbacks[variant]} | | | | |", flush=True)


def batch_shape(text: str) -> tuple[int, int]:
    batch, length = map(int, text.split("x"))
    return batch, length


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("modes", nargs="+", choices=list(MODES))
    add("--device", choices=["cuda", "cpu"], default="cuda", help="the CPU captures nothing")
    add("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    add("--batches", nargs="+", type=batch_shape, default=[(32, 512), (8, 128)], help="as 32x512")
    add("--layers", type=int, default=12)
    add("--width", type=int, default=768, help=f"a multiple of {bert.HEAD_WIDTH}")
    add("--rounds", type=int, default=5, help="the turns that each variant takes")
    add("--turn", type=float, default=0.3, help="the seconds in a turn")
    add("--limit", type=float, default=300, help="the seconds that compiling may take")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    with scorecard(options.device) as card:
        for mode in options.modes:
            for batch, length in options.batches:
                report(mode, batch, length, card, options)


if __name__ == "__main__":
    main()
