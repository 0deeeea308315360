"""Compiles the attention kernels for three GPUs, with none at hand: part of `make cuda-check`.

Each is specialised as a real launch would be. It must use the tensor cores, spill no register and
fit in the shared memory that every GPU from sm_80 on has. Its loop may have only a few barriers.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import re
import runpy
import subprocess
import tempfile
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import torchrand as tr
from torchrand._attention import fused
from torchrand._torch import compiler

HOST_TIME = "The host's time for a GPU's attention, in ms"
SHARED_BYTES = 99 * 1024
# The dtype, the length, the width of a head, the groups, and the mask's shape and dtype if any.
VARIANTS: dict[str, tuple[torch.dtype, int, int, int, Any]] = {
    "plain": (torch.bfloat16, 256, 64, 4, None),
    "causal, grouped, wide": (torch.bfloat16, 256, 128, 2, None),
    "padded, ragged": (torch.float16, 200, 64, 4, ((1, 200), torch.bool)),
    "masked": (torch.bfloat16, 256, 64, 4, ((256, 256), torch.bool)),
    "biased, wide": (torch.bfloat16, 256, 96, 4, ((256, 256), torch.float32)),
}


@functools.cache
def binder_of(kernel: Any, target: GPUTarget) -> Any:
    """What Triton runs on the host at each launch, to specialise the kernel on its arguments."""
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(target))


def compile_launch(kernel: Any, target: GPUTarget, *args: Any, **keywords: Any) -> Any:
    """The steps of Triton's own launch, up to the one that needs a GPU."""
    bound = binder_of(kernel, target)(*args, **keywords)
    options, *source = kernel._pack_args(make_backend(target), keywords, *bound)
    return triton.compile(ASTSource(kernel, *source), target, vars(options))


@contextlib.contextmanager
def launching(launch: Callable[..., object]) -> Iterator[None]:
    """Has attention on the CPU call launch(kernel, *args, **keywords) for each fused kernel."""
    real = fused.kernel

    def stand_in(name: str) -> Any:
        return collections.defaultdict(lambda: partial(launch, real(name)))  # for any grid

    with (
        mock.patch.object(compiler, "GPU", "cpu"),
        mock.patch.multiple(fused, kernel=stand_in, can_launch=bool),
    ):
        yield


def launches(variant: str, capability: int) -> dict[str, Any]:
    """The compiled kernels of a forward and a backward pass."""
    dtype, length, width, groups, mask = VARIANTS[variant]
    q, k = (torch.zeros(1, n, length, width, dtype=dtype, requires_grad=True) for n in (4, groups))
    found, target = {}, GPUTarget("cuda", capability, 32)

    def record(kernel: Any, *args: Any, **keywords: Any) -> None:
        found[kernel.__name__] = compile_launch(kernel, target, *args, **keywords)

    with launching(record):
        given = mask and torch.ones(mask[0], dtype=mask[1])
        out = tr.scaled_dot_product_attention(q, k, k, given, 0.1, groups < 4, enable_gqa=True)
        out.backward(torch.zeros_like(out))
    return found


def print_host_time() -> None:
    """Of a tiny call, with all of Triton's launch but the driver's call. No time is asserted."""
    targets_of = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/targets.py"))[
        "targets_of"
    ]
    q, target = torch.zeros(2, 2, 8, 16).half().requires_grad_(), GPUTarget("cuda", 90, 32)
    forward = partial(tr.scaled_dot_product_attention, q, q, q, None, 0.1, True)
    jobs: dict[str, Callable[[], object]]
    jobs = {"forward": forward, "both ways": lambda: torch.autograd.grad(forward(), q, q)}
    with launching(lambda kernel, *args, **keywords: binder_of(kernel, target)(*args, **keywords)):
        for name, job in jobs.items():
            best = min(timeit.repeat(job, number=50, repeat=20)) / 50
            goals = [
                f", target {x.value}{', missed' * (not x.is_met(best * 1e3))}"
                for x in targets_of(HOST_TIME, name)
            ]
            print(f"{HOST_TIME}, {name}: {best * 1e3:.2f}{''.join(goals)}")


def barriers_in_loop(ptx: str) -> int:
    """The most that lie between a label and a later branch back to it."""
    loops = re.findall(r"(?=^(\$L__BB\w+):(.*?)bra(?:\.uni)?\s+\1;)", ptx, re.M | re.S)
    return max(body.count("bar.sync") for _, body in loops)


def check(variant: str, capability: int) -> bool:
    kernels, passes = launches(variant, capability), True
    for name, compiled in kernels.items():
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
        product = "wgmma.mma_async" if capability == 90 else "mma.sync"
        shared, barriers = compiled.metadata.shared, barriers_in_loop(compiled.asm["ptx"])
        holds = product in compiled.asm["ptx"] and usage["STACK"] == "0" and shared <= SHARED_BYTES
        holds &= barriers <= (2 if name == "forward" else 3)
        figures = f"{usage['REG']} registers, {usage['STACK']} bytes spilled, {shared} shared"
        subject = f"sm_{capability}, {variant}, {name}"
        print(f"{'ok' if holds else 'FAILED'}: {subject}: {figures}, {barriers} barriers")
        passes &= holds
    return passes and kernels.keys() == fused.TILINGS.keys()


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        checks = [pool.submit(check, *each) for each in itertools.product(VARIANTS, (80, 86, 90))]
    print_host_time()
    raise SystemExit(not all(each.result() for each in checks))
