"""Chooses the GPU architectures to compile for, written as in TORCH_CUDA_ARCH_LIST."""

from __future__ import annotations

import ctypes
import os
import re
import sys

from cuda_toolkit import Toolkit, Unusable

# Machine code also runs on the later minor versions of its major, so one of each is enough.
DEFAULT = [(7, 5), (8, 0), (9, 0), (10, 0), (12, 0)]

OLDEST = (7, 0)  # whose kernels can take arguments as __grid_constant__

# The names that torch takes in place of numbers.
_NAMED = {
    "Maxwell": "5.0 5.2+PTX",
    "Maxwell+Tegra": "5.3",
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Volta+Tegra": "7.2",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ampere+Tegra": "8.7",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 10.3 12.0 12.1+PTX",
    "Blackwell+Tegra": "11.0",
}
_FORM = re.compile(r"(\d+)\.(\d[af]?)(\+PTX)?")


def visible() -> list[tuple[int, int]]:
    """The GPUs' compute capabilities, from the driver: the build's torch may be unable to ask."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        found.append((major.value, minor.value))
    return found


def _without_old(architectures: list[str], oldest: tuple[int, int]) -> list[str]:
    """Many container images list every architecture, and one too old would fail the whole build."""
    old = [
        each
        for each in architectures
        if (parts := _FORM.fullmatch(each)) and (int(parts[1]), int(parts[2][0])) < oldest
    ]
    reason = f"the oldest that this toolkit can build them for is {oldest[0]}.{oldest[1]}"
    if old == architectures:
        raise Unusable(f"TORCH_CUDA_ARCH_LIST has only {' '.join(old)}, and {reason}")
    if old:
        print(f"torchrand: no CUDA kernels for {' '.join(old)}: {reason}", file=sys.stderr)
    return [each for each in architectures if each not in old]


def choose(toolkit: Toolkit) -> list[str]:
    """TORCH_CUDA_ARCH_LIST, else those of the visible GPUs, else the default ones that it has."""
    given = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if given and given != ["native"]:
        named = dict.fromkeys(each for word in given for each in _NAMED.get(word, word).split())
        return _without_old(list(named), max(OLDEST, toolkit.capabilities[0]))
    known = [each for each in toolkit.capabilities if each >= OLDEST]
    gpus = visible()
    # A GPU that is newer than the toolkit gets the nearest architecture below it.
    nearest = {max(k for k in known if k <= gpu) for gpu in gpus if gpu >= known[0]}
    if gpus and not nearest:
        if max(gpus) < OLDEST:
            raise Unusable(f"they need a GPU of compute capability {OLDEST[0]}.0 or later")
        raise Unusable(f"CUDA {toolkit.release} no longer compiles for this GPU, so use CUDA 12")
    chosen = sorted(nearest) or [each for each in DEFAULT if each in known]
    *older, newest = (f"{major}.{minor}" for major, minor in chosen)
    return [*older, f"{newest}+PTX"]


def flags(architectures: list[str]) -> list[str]:
    made = []
    for architecture in architectures:
        parts = _FORM.fullmatch(architecture)
        if parts is None:
            raise Unusable(f"TORCH_CUDA_ARCH_LIST has {architecture!r}, which is not like 9.0+PTX")
        number = parts[1] + parts[2]
        kinds = ["sm", "compute"] if parts[3] else ["sm"]
        made += [f"-gencode=arch=compute_{number},code={kind}_{number}" for kind in kinds]
    return made
