"""Times competitors in one run, taking turns so that a noisy moment falls on all alike."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping

Job = Callable[[], object]


def _once(job: Job, calls: int, finish: Job) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        job()
    finish()
    return (time.perf_counter() - start) / calls


def race(jobs: Mapping[str, Job], rounds: int = 7, finish: Job = lambda: None) -> dict[str, float]:
    """Each job's best time for one call, in seconds. `finish` waits for a device."""
    calls = {}
    for name, job in jobs.items():
        _once(job, 1, finish)
        calls[name] = math.ceil(0.01 / _once(job, 1, finish))  # enough for 10 ms
    best = dict.fromkeys(jobs, math.inf)
    for _ in range(rounds):
        for name, job in jobs.items():
            best[name] = min(best[name], _once(job, calls[name], finish))
    return best
