"""Why the CUDA kernels may be unable to run, each reason with its cure."""

import ctypes
import re

import torch

Version = tuple[int, int]

_REBUILD = "in torchrand's source run `TORCHRAND_CUDA=1 pip install --force-reinstall --no-deps .`"
_GET_TORCH = "Install a CUDA build of torch"


def driver_version() -> Version | None:
    """The newest CUDA that the driver supports, if there is a driver. This does not start CUDA."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def _parsed(version: str) -> Version:
    major, minor = version.split(".")
    return int(major), int(minor)


def not_built(reason: str) -> str:
    first = f"{_GET_TORCH}. " if torch.version.cuda is None else ""
    return (
        f"no CUDA kernels: {reason}. {first}With a CUDA toolkit of version 12 or later, "
        f"{_REBUILD}. Without one, TORCHRAND_CUDA=pypi takes CUDA 13's compiler from PyPI"
    )


def of_machine(toolkit: str, driver: Version | None) -> str | None:
    """What keeps this toolkit's library off every GPU. A missing driver is torch's to report."""
    if torch.version.cuda is None:
        return f"no CUDA kernels: torch {torch.__version__} has no CUDA. {_GET_TORCH}"
    if driver and driver[0] < _parsed(toolkit)[0]:
        return (
            f"no CUDA kernels: they were built with CUDA {toolkit}, and the NVIDIA driver supports "
            f"only CUDA {dotted(driver)}. Update the driver, or set CUDA_HOME to a CUDA 12 toolkit "
            f"and {_REBUILD}"
        )
    return None


def of_gpu(gpu: Version, architectures: str, toolkit: str, driver: Version | None) -> str | None:
    """What keeps the library off a GPU of this compute capability."""
    has_ptx = False
    for number, suffix, ptx in re.findall(r"(\d+\.\d)([af]?)(\+PTX)?", architectures):
        built = _parsed(number)
        if gpu == built or (gpu > built and gpu[0] == built[0] and suffix != "a"):
            return None
        has_ptx |= bool(ptx) and not suffix and gpu > built
    start = f"no CUDA kernels for a GPU of compute capability {dotted(gpu)}"
    cure = f"with TORCH_CUDA_ARCH_LIST={dotted(gpu)} and a toolkit that has it, {_REBUILD}"
    if not has_ptx:
        return f"{start}: they were built for {architectures}. To add it, {cure}"
    if driver and driver < _parsed(toolkit):
        return (
            f"{start}: a driver for CUDA {dotted(driver)} cannot compile the PTX of CUDA "
            f"{toolkit}. Update the driver, or {cure}"
        )
    return None


def of_accelerator() -> str | None:
    """From torch 2.13, DLPack gives the stream of torch's one accelerator and of no other."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type == "cuda":
        return None
    return (
        f"no CUDA kernels: torch's accelerator is {accelerator.type}, which hides CUDA's current "
        "stream. Run without the extension that registers it"
    )
