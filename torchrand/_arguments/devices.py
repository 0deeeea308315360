"""Devices: naming one, and whether it has kernels of ours or draws through the CPU."""

import torch

from .._kernels import cuda
from .errors import Unavailable, bad_type, bad_value

Device = torch.device | str | int
CPU = torch.device("cpu")


def as_device(function: str, name: str, device: Device) -> torch.device:
    """An NVIDIA GPU that lacks its kernels is refused, so that a faulty install does not hide."""
    if not isinstance(device, torch.device):
        if not isinstance(device, str | int):
            raise bad_type(function, name, "a torch.device or a string", device)
        try:
            device = torch.device(device)
        except RuntimeError:
            raise bad_value(function, name, "name a device", repr(device)) from None
    if device.type == "cuda" and not cuda.IS_ROCM and (problem := cuda.problem_on(device.index)):
        raise Unavailable(f"torchrand.{function}: {problem}")
    return device


def has_kernels(device: torch.device) -> bool:
    if device.type == "cuda":
        return not cuda.problem_on(device.index)
    return device.type in ("cpu", "meta")


def draws_through_cpu(device: torch.device) -> bool:
    """Whether torchrand has no kernels for this kind of device, as for MPS, XPU and ROCm."""
    return cuda.IS_ROCM if device.type == "cuda" else device.type not in ("cpu", "meta")


def kernels_device(device: torch.device) -> torch.device:
    """Where the kernels run that serve this device. It can hold float64, which MPS cannot."""
    return CPU if draws_through_cpu(device) else device
