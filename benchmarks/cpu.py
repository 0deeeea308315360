"""torchrand against stock PyTorch on the CPU: `make bench`."""

from __future__ import annotations

import argparse
from functools import partial

import torch
from rows import Row, rows
from timing import Job, race

import torchrand as tr

TARGET_SHARE = {"avx512": 1.0, "avx2": 0.5}


def on_threads(threads: int, job: Job) -> None:
    torch.set_num_threads(threads)
    job()


def report(row: Row, n: int) -> None:
    jobs = {"stock": (1, row.stock), "ours": (1, row.ours), "two": (2, row.ours)}
    times = race({name: partial(on_threads, *job) for name, job in jobs.items()})
    ratio, share = times["stock"] / times["ours"], TARGET_SHARE.get(str(tr.info()["cpu_path"]))
    target = row.target * share if row.target and share else None
    verdict = "" if target is None else f"{target:8.1f}{'' if ratio >= target else '  missed'}"
    print(
        f"{row.name:32}{times['stock'] / n * 1e9:9.2f}{times['ours'] / n * 1e9:9.2f}"
        f"{times['ours'] / times['two']:11.2f}{ratio:8.1f}{verdict}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the rows whose names contain one of these")
    parser.add_argument("--log2-size", type=int, default=22)
    options = parser.parse_args()
    n = 2**options.log2_size
    print(tr.info())
    print(f"{n} elements; ns an element on one thread; the gain from a second; stock / torchrand")
    print(f"{'':32}{'stock':>9}{'ours':>9}{'2 threads':>11}{'ratio':>8}{'target':>8}")
    for row in rows(n):
        if any(word in row.name for word in options.only or [""]):
            report(row, n)


if __name__ == "__main__":
    main()
