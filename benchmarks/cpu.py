"""torchrand against stock PyTorch and other libraries on the CPU: `make bench`."""

from __future__ import annotations

import argparse
import ctypes
import os
import platform
from functools import partial
from itertools import chain

import calls
import torch
from harness import whole_calls
from harness.results import Table
from harness.timing import Job, best_times
from targets import targets_of
from workloads import attention, bare_loops, batches, peers, tokens, updates, vision
from workloads.rows import Row, rows

import torchrand as tr


def on_threads(threads: int, job: Job) -> None:
    torch.set_num_threads(threads)
    job()


def reuse_memory() -> None:
    """Else whether glibc gives 32 MB as fresh pages, which fault, depends on who ran before."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # as in malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def confined(n: int) -> dict[str, peers.Ways]:
    """The peers, with any threads that they start kept on one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    found = peers.installed(n)
    os.sched_setaffinity(0, cores)
    return found


def report(table: Table, row: Row, n: int, others: dict[str, peers.Ways]) -> None:
    jobs = {("stock", 0): (1, row.stock), ("ours", 0): (1, row.ours), ("two", 0): (2, row.ours)}
    for peer, ways in others.items():
        jobs |= {(peer, i): (1, job) for i, job in enumerate(ways.get(row.name, []))}
    best: dict[str, float] = {}
    for (name, _), time in best_times(
        {key: partial(on_threads, *job) for key, job in jobs.items()}, rounds=21
    ).items():
        best[name] = min(time, best.get(name, time))

    ours = best["ours"]
    ratios = [best[peer] / ours if peer in best else None for peer in ("stock", *others)]
    table.add(row.name, ours / n * 1e9, ours / best["two"], *ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the rows whose names contain one of these")
    parser.add_argument("--log2-size", type=int, default=22)
    options = parser.parse_args()
    n, only = 2**options.log2_size, options.only
    # Stock's matrices of scores are fresh pages in a real program too, so these come first.
    whole_calls.report("Attention", attention.on_cpu(), only)
    reuse_memory()
    on_threads(2, partial(tr.rand, n))  # starts torch's threads while they may use any core
    others = confined(n)
    chosen = [row for row in rows(n) if any(word in row.name for word in only or [""])]
    for title, are_main, own in ("Draws", True, others), ("Other draws", False, {}):
        table = Table(title, "draw", "ns", "2 threads", "stock", *own, judged=["stock"])
        for row in [row for row in chosen if bool(targets_of("Draws", row.name)) == are_main]:
            report(table, row, n, own)
    whole_calls.report("Layouts", vision.on_cpu(n), only)
    whole_calls.report("Whole models", updates.rows(4 * n), only)
    whole_calls.report("Samples and tokens", chain(batches.on_cpu(), tokens.on_cpu()), only)
    whole_calls.report("Bare loops", bare_loops.on_cpu(n), only)
    calls.report(only)


if __name__ == "__main__":
    main()
