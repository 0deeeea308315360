"""Compiles the attention kernels for the A100 and the H100, with no GPU: part of `make cuda-check`.

Each is specialised as a real launch would be. It must use the tensor cores, spill no register and
fit in the shared memory that every GPU from sm_80 on has.
"""

from __future__ import annotations

import itertools
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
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

SHARED_BYTES = 99 * 1024
# The dtype, the length, the width of a head, the groups, and the mask's shape and dtype if any.
VARIANTS: dict[str, tuple[torch.dtype, int, int, int, Any]] = {
    "plain": (torch.bfloat16, 256, 64, 4, None),
    "causal, grouped, wide": (torch.bfloat16, 256, 128, 2, None),
    "padded, ragged": (torch.float16, 200, 64, 4, ((1, 200), torch.bool)),
    "biased, wide": (torch.bfloat16, 256, 96, 4, ((256, 256), torch.float32)),
}


def compile_launch(kernel: Any, target: GPUTarget, *args: Any, **keywords: Any) -> Any:
    """The steps of Triton's own launch, up to the one that needs a GPU."""
    backend = make_backend(target)
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, options = binder(*args, **keywords)
    options, *source = kernel._pack_args(backend, keywords, bound, specialization, options)
    return triton.compile(ASTSource(kernel, *source), target, vars(options))


def launches(variant: str, capability: int) -> dict[str, Any]:
    """The compiled kernels of a forward and a backward pass."""
    dtype, length, width, groups, mask = VARIANTS[variant]
    q, k = (torch.zeros(1, n, length, width, dtype=dtype, requires_grad=True) for n in (4, groups))
    found, kernel, target = {}, fused.kernel, GPUTarget("cuda", capability, 32)

    def record(name: str, *args: Any, **keywords: Any) -> None:
        found[name] = compile_launch(kernel(name), target, *args, **keywords)

    def stand_in(name: str) -> Any:
        return mock.MagicMock(__getitem__=lambda *_: partial(record, name))

    with (
        mock.patch.object(compiler, "GPU", "cpu"),
        mock.patch.multiple(fused, kernel=stand_in, _has_tensor_cores=bool),
    ):
        given = mask and torch.ones(mask[0], dtype=mask[1])
        out = tr.scaled_dot_product_attention(q, k, k, given, 0.1, groups < 4, enable_gqa=True)
        out.backward(torch.zeros_like(out))
    return found


def check(variant: str, capability: int) -> bool:
    kernels, passes = launches(variant, capability), True
    for name, compiled in kernels.items():
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
        product = "wgmma.mma_async" if capability == 90 else "mma.sync"
        shared = compiled.metadata.shared
        holds = product in compiled.asm["ptx"] and usage["STACK"] == "0" and shared <= SHARED_BYTES
        figures = f"{usage['REG']} registers, {usage['STACK']} bytes spilled, {shared} shared"
        print(f"{'ok' if holds else 'FAILED'}: sm_{capability}, {variant}, {name}: {figures}")
        passes &= holds
    return passes and kernels.keys() == fused.TILINGS.keys()


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        checks = [pool.submit(check, *each) for each in itertools.product(VARIANTS, (80, 90))]
    raise SystemExit(not all(each.result() for each in checks))
