"""torchrand against stock PyTorch and other libraries on the CPU: `make bench`."""

from __future__ import annotations

import argparse
import ctypes
import os
import platform
from functools import partial
from itertools import chain
from pathlib import Path

import calls
import torch
from harness import whole_calls
from harness.timing import Job, best_times
from workloads import attention, bare_loops, batches, peers, tokens, updates
from workloads.rows import Row, rows

import torchrand as tr

TARGET_SHARE = {"avx512": 1.0, "avx2": 0.5}
PATH = str(tr.info()["cpu_path"])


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


def report(row: Row, n: int, others: dict[str, peers.Ways]) -> float:
    """Prints a row of a Markdown table, and returns stock's time over ours."""
    jobs = {("stock", 0): (1, row.stock), ("ours", 0): (1, row.ours), ("two", 0): (2, row.ours)}
    for peer, ways in others.items():
        jobs |= {(peer, i): (1, job) for i, job in enumerate(ways.get(row.name, []))}
    best: dict[str, float] = {}
    for (name, _), time in best_times(
        {key: partial(on_threads, *job) for key, job in jobs.items()}, rounds=21
    ).items():
        best[name] = min(time, best.get(name, time))

    ours, ratio = best["ours"], best["stock"] / best["ours"]
    target = (row.target or 0) * TARGET_SHARE.get(PATH, 0)
    cells = [
        f"{row.name:30}",
        f"{ours / n * 1e9:5.2f}",
        f"{ours / best['two']:4.2f}",
        f"{ratio:5.1f}",
    ]
    cells.append(f"{target:g}{', missed' * (ratio < target)}".ljust(12) if target else " " * 12)
    cells += [f"{best[peer] / ours:5.1f}" if peer in best else " " * 5 for peer in others]
    print("| " + " | ".join(cells) + " |", flush=True)
    return ratio


def chart(ratios: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    ranked = dict(sorted(ratios.items(), key=lambda item: item[1]))
    figure = Figure(figsize=(7, 0.7 + 0.19 * len(ranked)), layout="constrained", dpi=110)
    axes = figure.subplots()
    axes.bar_label(
        axes.barh(list(ranked), list(ranked.values()), color="#2a6f97"), fmt="%.1f", padding=3
    )
    axes.set_title(f"Times stock PyTorch's speed ({PATH}, one thread)", loc="left")
    axes.margins(x=0.07, y=0.01)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the rows whose names contain one of these")
    parser.add_argument("--log2-size", type=int, default=22)
    parser.add_argument("--chart", type=Path, help="draw the rows that have targets into this file")
    options = parser.parse_args()
    n = 2**options.log2_size
    # Stock's matrices of scores are fresh pages in a real program too, so these come first.
    whole_calls.report(attention.on_cpu(), options.only)
    reuse_memory()
    on_threads(2, partial(tr.rand, n))  # starts torch's threads while they may use any core
    others = confined(n)
    print(
        f"torch {torch.__version__}, {PATH}, {n} elements. Ratios are another's time over ours.\n"
    )
    print(
        "| " + " | ".join(["row".ljust(30), "ns", "2 threads", "stock", "target", *others]) + " |"
    )
    print("|" + " --- |" * (5 + len(others)))
    ratios: dict[str, float] = {}
    for row in rows(n):
        if any(word in row.name for word in options.only or [""]):
            ratio = report(row, n, others)
            ratios |= {row.name: ratio} if row.target else {}
    if options.chart:
        chart(ratios, options.chart)
    whole_calls.report(chain(bare_loops.on_cpu(n), batches.on_cpu(), tokens.on_cpu()), options.only)
    whole_calls.report(updates.rows(4 * n, share=TARGET_SHARE.get(PATH, 0)), options.only)
    calls.report(options.only)


if __name__ == "__main__":
    main()
