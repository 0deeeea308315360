"""What can be known of the CUDA kernels without a GPU: `make cuda-check`.

It builds them for the H100 and loads them beside a CUDA build of torch, then reads the compiler's
output for inexact instructions, spills and the length of the inner loops. It works on a copy of the
package, whose CPU kernels `make build` has compiled.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import operator
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cuda_build
import cuda_toolkit
from sass_budgets import BUDGETS, CARDS, PIPES, instructions

ROOT = Path(__file__).resolve().parents[1]
COPY, OBJECTS = ROOT / "build/cuda-check/copy", ROOT / "build/cuda-check/objects"
LIBRARY = COPY / "torchrand/_kernels" / cuda_build.LIBRARY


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
    return run("cuobjdump", *arguments, PATH=f"{os.environ['PATH']}:{spare}")


def demangled(text: str) -> str:
    plain = subprocess.run(["c++filt"], input=text, text=True, capture_output=True, check=True)
    return plain.stdout.replace("torchrand::cuda::", "")


@functools.cache
def machine_code(ptx: str, architecture: str) -> str:
    """The SASS of the kernels that have budgets. The library's PTX serves every architecture."""
    sass = ""
    for module in ptx.split("\n.version")[1:]:
        names = re.findall(r"\.entry (\w+)", module)
        plain = zip(names, demangled("\n".join(names)).splitlines(), strict=True)
        wanted = [x for x, text in plain if any(f"void {b.loop[0]}" in text for b in BUDGETS)]
        if wanted:
            code = ".version" + module.partition("\nFatbin")[0]
            (COPY / "one.ptx").write_text(code.replace(".target sm_90", f".target {architecture}"))
            options = f"-arch={architecture}", "--fmad=false", f"--entry={','.join(wanted)}"
            run(cuda_toolkit.find().nvcc.with_name("ptxas"), *options, "one.ptx", "-o", "one.cubin")
            sass += cuobjdump("-sass", "one.cubin")
    return demangled(sass)


def check_budgets(ptx: str, card: str) -> None:
    sass, over = machine_code(ptx, CARDS[card].architecture), []
    print(f"\n| {card}: instructions an element, of its budget | {' | '.join(PIPES)} | share |")
    for budget in BUDGETS:
        counts, limits = instructions(sass, budget), budget.limits(card)
        busiest = max(map(operator.truediv, counts.values(), CARDS[card].rates))
        cells = " | ".join(f"{counts[pipe]:.1f} of {limits[pipe]:g}" for pipe in PIPES)
        print(f"| {budget.name} | {cells} | {min(budget.clocks(card) / busiest, 1):.0%} |")
        over += [budget.name] * any(counts[pipe] > limits[pipe] for pipe in PIPES)
    expect(not over, f"all {len(BUDGETS)} kernels are within their budgets on an {card}", over)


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
    (OBJECTS / "kernels.ptx").write_text(
        ptx := cuobjdump("-ptx", LIBRARY)
    )  # for tests/gpu/test_ptx.py
    exact = ptx.replace("rcp.approx.ftz.f32 to_refine,", "")
    # Without a rounding mode, ptxas may fuse a multiply and an add.
    inexact = re.findall(r"\S*\.(?:approx|ftz|full)\b\S*|\b(?:add|sub|mul|mad)\.f(?:32|64)", exact)
    expect("fma.rn.f32" in ptx and not inexact, "the PTX is exact", set(inexact))

    spills = re.findall(r"properties for (\S+)\n.*?(\d+) bytes spill stores", log)
    spilled = demangled("\n".join(name for name, size in spills if size != "0"))
    expect(spills and not spilled, f"none of {len(spills)} functions spills", spilled)

    for card in CARDS:
        check_budgets(ptx, card)


if __name__ == "__main__":
    main()
