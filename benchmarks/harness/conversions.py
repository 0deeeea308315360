"""Times jobs in turns, each under one of the ways to convert a program."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torchrand as tr
from harness.timing import Job, best_times


@contextlib.contextmanager
def converted(way: str, model: Any) -> Iterator[None]:
    """A program with no model to patch runs under `override` instead."""
    with contextlib.ExitStack() as stack:
        if way in ("enable", "drop_in=False"):
            tr.enable(drop_in=way == "enable")
            stack.callback(tr.disable)
        elif way == "patch" and model is None:
            stack.enter_context(tr.override())
        elif way == "patch":
            stack.callback(tr.patch(model).undo)
        yield


def best_in_turns(jobs: dict[str, tuple[str, Job]], turns: int = 30) -> dict[str, float]:
    """The best time of each job, which runs under the way that is given with it."""
    best = dict.fromkeys(jobs, math.inf)
    for _ in range(turns):
        for name, (way, job) in jobs.items():
            with converted(way, None):
                best[name] = min(best[name], best_times({name: job}, rounds=0)[name])
    return best
