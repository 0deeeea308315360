"""The cheapest kernels against loops that do their arithmetic and nothing else."""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import compiler_flags as flags

import torchrand as tr
from torchrand._kernels.native import use_cpu_path
from workloads.rows import Row

_SEED = 20111115


def _compile(path: str) -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".cpp")
    options = ["-std=c++20", "-O3", *flags.INSTRUCTIONS[path], *flags.scheduling(flags.CXX)]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/{path}.so"
        command = [*flags.CXX.split(), *options, "-shared", "-fPIC", str(source), "-o", library]
        subprocess.run(command, check=True)
        return ctypes.CDLL(library)


def _rows(path: str, n: int) -> Iterator[Row]:
    loops, key, x, out = _compile(path), tr.key(_SEED), tr.randn(n), tr.randn(n)
    at, source = ctypes.c_void_p(out.data_ptr()), ctypes.c_void_p(x.data_ptr())
    for name, ours in {
        "uniform": partial(tr.uniform_, out, key=key),
        "exponential": partial(tr.exponential_, out, key=key),
        "dropout": partial(tr.dropout, x, 0.1, out=out, key=key),
    }.items():
        bare = partial(getattr(loops, name), at, ctypes.c_int64(n), ctypes.c_uint64(_SEED), source)
        expected = ours().clone()
        bare()
        if out.isclose(expected, atol=1e-4).float().mean() < 0.999:  # all but ties and tails
            raise RuntimeError(f"the bare loop for {name} does not draw what the kernel does")
        yield Row(f"{name} / a bare loop, {path}", ours, bare)


def on_cpu(n: int) -> Iterator[Row]:
    """For each x86 vector path of this CPU, which is in use until the next row is asked for."""
    chosen, usable = str(tr.info()["cpu_path"]), str(tr.info()["cpu_paths"])
    try:
        for path in ("avx512", "avx2"):
            if path in usable and n >= 1024:
                use_cpu_path(path)
                yield from _rows(path, n)
    finally:
        use_cpu_path(chosen)
