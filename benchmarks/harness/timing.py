"""Times competitors in one run, taking turns so that a noisy moment falls on all alike."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Job = Callable[[], object]
Name = TypeVar("Name")


def _once(job: Job, calls: int, finish: Job) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        job()
    finish()
    return (time.perf_counter() - start) / calls


def best_times(
    jobs: Mapping[Name, Job], rounds: int = 7, turn: float = 0.01, finish: Job = lambda: None
) -> dict[Name, float]:
    """Each job's best time for one call, in seconds.

    In each round a job is called for about `turn` seconds. `finish` waits for a device.
    """
    best = {}
    for name, job in jobs.items():
        warming = _once(job, 1, finish)
        best[name] = _once(job, 1, finish) if warming < 5 else warming
    for _ in range(rounds):
        for name, job in jobs.items():
            if best[name] < 1:  # noise matters little to a longer one
                best[name] = min(best[name], _once(job, math.ceil(turn / best[name]), finish))
    return best
