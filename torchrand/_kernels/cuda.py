"""Loads the CUDA kernels where that is possible, and says what graph capture allows."""

import ctypes
import functools
import json
from pathlib import Path

import torch
from torch import Tensor

from .._torch import private
from . import cuda_problems
from .native import entry

IS_ROCM = torch.version.hip is not None  # whose GPUs torch calls "cuda" too
_NOTE = Path(__file__).with_name("_cuda.json")
_built = json.loads(_NOTE.read_text()) if _NOTE.exists() else {"problem": "they were not built"}
architectures: str | None = _built.get("architectures")
toolkit: str | None = _built.get("toolkit")


@functools.cache
def gpu_problems() -> dict[int, str]:
    """The GPUs that a loaded library cannot serve, by index, and why. This starts CUDA."""
    if IS_ROCM or not (architectures and toolkit and torch.cuda.is_available()):
        return {}
    built = architectures, toolkit, cuda_problems.driver_version()
    found = [
        cuda_problems.of_gpu(torch.cuda.get_device_capability(index), *built)
        or cuda_problems.of_accelerator()
        for index in range(torch.cuda.device_count())
    ]
    return {index: reason for index, reason in enumerate(found) if reason}


def _load() -> str | None:
    """Gives the library to the entry, or else says why no GPU can use it."""
    if IS_ROCM:
        return "this torch is for ROCm, whose GPUs draw through the CPU"
    if toolkit is None:
        return cuda_problems.not_built(_built.get("problem", "their build is out of date"))
    if reason := cuda_problems.of_machine(toolkit, cuda_problems.driver_version()):
        return reason
    try:
        kernels = ctypes.CDLL(str(_NOTE.with_name("_cuda.abi3.so")))
    except OSError as error:
        return cuda_problems.not_built(f"their library does not load ({error})")
    table = ctypes.addressof(ctypes.c_char.in_dll(kernels, "torchrand_gpu"))
    entry.use_gpu(table, lambda index: index not in gpu_problems())
    return None


problem = _load()


@private.at_trace_time
def problem_on(index: int | None) -> str | None:
    """Why the GPU of this index, or else the current one, has no kernels."""
    if problem or not gpu_problems():
        return problem
    return gpu_problems().get(torch.cuda.current_device() if index is None else index)


def is_capturing(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and not torch.compiler.is_compiling()
        and torch.cuda.is_initialized()
        and torch.cuda.is_current_stream_capturing()
    )


def frozen_error(function: str) -> RuntimeError:
    return RuntimeError(
        f"torchrand.{function}: a CUDA graph would freeze a key or generator that is on the CPU, "
        "and repeat its values. Move it to the GPU first: generator.to('cuda') or key.cuda()"
    )


def moved(function: str, tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on `device`. A copy from the CPU does not wait, and is refused under capture."""
    if tensor.is_cpu and is_capturing(device):
        raise frozen_error(function)
    # Pinned memory would be read later, after the caller may have changed it.
    staged = tensor.is_cpu and device.type == "cuda" and not torch.compiler.is_compiling()
    return tensor.to(device, non_blocking=staged and not tensor.is_pinned())
