"""`python -m torchrand` reports on the installation, and exits with 1 if a device fails."""

import importlib.metadata
import sys
import time
import warnings

import torch

from . import _known_answers
from ._arguments.devices import draws_through_cpu
from ._attention import fused
from ._kernels import cuda, cuda_problems, native
from ._kernels.info import info

_REPORT = (
    "Reinstall without compiler flags of your own, and if that does not help, report all of this"
)


def _say(subject: str, text: object) -> None:
    print(f"{subject + ':':<14}{text}", flush=True)


def _check(device: str, name: str) -> bool:
    start, total = time.perf_counter(), len(_known_answers.checks_for(device))
    with warnings.catch_warnings(record=True) as warned:
        wrong = _known_answers.wrong_on(device)
    right = f"{total - len(wrong)} of" if wrong else "all"
    _say(
        device,
        f"{name}: {right} {total} known answers are right ({time.perf_counter() - start:.1f} s)",
    )
    for warning in warned:
        _say("  warning", warning.message)
    for each in wrong:
        _say("  WRONG", each)
    if wrong:
        _say("  to do", _REPORT)
    return not wrong


def _check_gpu(index: int) -> bool:
    capability = cuda_problems.dotted(torch.cuda.get_device_capability(index))
    device, name = f"cuda:{index}", f"{torch.cuda.get_device_name(index)} ({capability})"
    if problem := cuda.problem_on(index):
        _say(device, f"{name}: NOT SERVED: {problem}")
        return False
    passed = _check(device, name)
    is_fused = fused.can_launch(torch.device(device))
    _say("  attention", "fused" if is_fused else "blockwise, since fusing needs sm_80 and Triton")
    return passed


def _why_no_gpu(driver: cuda_problems.Version | None) -> str:
    if cuda.IS_ROCM:
        return "check rocm-smi and HIP_VISIBLE_DEVICES"
    if torch.version.cuda is None:
        return "this torch has no CUDA"
    if driver is None:
        return "there is no NVIDIA driver. Install one, or give the container its GPUs"
    if driver[0] < int(torch.version.cuda.partition(".")[0]):
        return f"the driver is too old for it. Update that, or install torch for CUDA {driver[0]}"
    return "check nvidia-smi and CUDA_VISIBLE_DEVICES"


def main() -> int:
    facts, driver = info(), cuda_problems.driver_version()
    _say("torchrand", facts["torchrand"])
    _say("Python", f"{facts['python']} on {facts['platform']}")
    _say("torch", f"{facts['torch']}, with CUDA {torch.version.cuda or 'left out'}")
    tritons = [each.version for each in importlib.metadata.distributions(name="triton")]
    _say("Triton", ", ".join(tritons) or "none, so a GPU's attention is not fused")
    _say("driver", f"for CUDA {cuda_problems.dotted(driver)}" if driver else "none of NVIDIA's")
    _say("CPU kernels", f"{native.cpu_path} runs; this CPU can run {', '.join(native.cpu_paths)}")
    built = f"built with CUDA {cuda.toolkit} for {cuda.architectures}"
    _say("CUDA kernels", built if cuda.toolkit else "not built")

    passed = [_check("cpu", f"{native.cpu_path}, {facts['threads']} threads")]
    other = torch.accelerator.current_accelerator(check_available=True)
    if other is not None and draws_through_cpu(other):
        passed.append(_check(other.type, "through the CPU"))
    elif torch.cuda.is_available():
        passed += [_check_gpu(index) for index in range(torch.cuda.device_count())]
    else:
        _say("cuda", f"torch sees no GPU: {_why_no_gpu(driver)}")
        if cuda.problem and sys.platform != "darwin":
            _say("for a GPU", cuda.problem)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
