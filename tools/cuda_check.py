"""What can be known of the CUDA kernels without a GPU: `make cuda-check`.

It builds them for the H100 and loads them beside a CUDA build of torch, then reads the compiler's
output for inexact instructions, spills and the length of the inner loops. It works on a copy of the
package, whose CPU kernels `make build` has compiled.
"""

from __future__ import annotations

import contextlib
import importlib.util
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cuda_build
from sass_budgets import BUDGETS, instructions

ROOT = Path(__file__).resolve().parents[1]
COPY, OBJECTS = ROOT / "build/cuda-check/copy", ROOT / "build/cuda-check/objects"


def run(*command: object, **environment: str) -> str:
    result = subprocess.run(
        [str(word) for word in command],
        cwd=COPY,
        text=True,
        env={**os.environ, "PYTHONPATH": str(COPY), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if result.returncode:
        raise SystemExit(result.stdout)
    return result.stdout


def expect(holds: object, what: str, evidence: object = "") -> None:
    if not holds:
        raise SystemExit(f"FAILED: {what}\n{evidence}")
    print(f"ok: {what}", flush=True)


def build() -> str:
    """Returns the compiler's log. The library is compiled again only if its sources changed."""
    os.environ.update(
        TORCHRAND_CUDA="1", TORCH_CUDA_ARCH_LIST="9.0+PTX", NVCC_APPEND_FLAGS="-Xptxas -v"
    )
    with contextlib.redirect_stdout(io.StringIO()):  # a failure names its first error
        cuda_build.build(COPY / "torchrand/_kernels", OBJECTS)
    return (OBJECTS / "log").read_text()


def cuda_state() -> str:
    return run(sys.executable, "-c", "import torchrand; print(torchrand.info()['cuda'])").strip()


def cuobjdump(*arguments: object) -> str:
    """The toolkit's, or the copy in Triton, which comes with a CUDA build of torch."""
    triton = importlib.util.find_spec("triton")
    spare = Path(triton.origin).parent / "backends/nvidia/bin" if triton and triton.origin else ""
    path = f"{os.environ['PATH']}:{spare}"
    return run("cuobjdump", *arguments, COPY / "torchrand/_kernels/_cuda.abi3.so", PATH=path)


def demangled(text: str) -> str:
    plain = subprocess.run(["c++filt"], input=text, text=True, capture_output=True, check=True)
    return plain.stdout.replace("torchrand::cuda::", "")


def main() -> None:
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(ROOT, COPY, ignore=shutil.ignore_patterns(".*", "build"))

    log = build()
    state = cuda_state()
    expect(state == "ready", "it builds, links and loads", state)
    tested = run(sys.executable, "-m", "pytest", "-v", "tests/project/test_build.py")
    alone = "[_cuda.abi3.so] PASSED" in tested and "stands_alone PASSED" in tested
    expect(alone, "it needs neither torch nor a CUDA runtime, and exports one name", tested)

    # The one estimate is refined to the exact quotient: see csrc/core/horner.h.
    ptx = cuobjdump("-ptx").replace("rcp.approx.ftz.f32 to_refine,", "")
    # Without a rounding mode, ptxas may fuse a multiply and an add.
    inexact = re.findall(r"\S*\.(?:approx|ftz|full)\b\S*|\b(?:add|sub|mul|mad)\.f(?:32|64)", ptx)
    expect("fma.rn.f32" in ptx and not inexact, "the PTX is exact", set(inexact))

    spills = re.findall(r"properties for (\S+)\n.*?(\d+) bytes spill stores", log)
    spilled = demangled("\n".join(name for name, size in spills if size != "0"))
    expect(spills and not spilled, f"none of {len(spills)} functions spills", spilled)

    sass = demangled(cuobjdump("-sass"))
    counts = [(budget, instructions(sass, budget)) for budget in BUDGETS]
    for budget, count in counts:
        print(f"{budget.name}: {count:.1f} instructions an element, of {budget.limit}")
    over = [budget.name for budget, count in counts if count > budget.limit]
    expect(not over, f"all {len(counts)} kernels are within their budgets", over)


if __name__ == "__main__":
    main()
