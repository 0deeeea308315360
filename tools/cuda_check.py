"""What can be known of the CUDA kernels without a GPU: `make cuda-check`.

It builds them for the H100 and loads them beside a CUDA build of torch, then reads the compiler's
output for inexact instructions, spills and the length of the inner loops. Given the folder where
package_check.sh left a wheel and its log, it checks those instead of building.
"""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COPY = ROOT / "build/cuda-check"

# An H100 issues about 39 instructions in the time it takes to move 4 bytes. A kernel, its bytes
# for each element, and the share of that speed that it must reach:
BUDGETS = [
    ("Uniform<float>, float, float, true", 4, 0.9),
    ("Bernoulli, float, float, true", 4, 0.9),
    ("Normal<float>, float, float, true", 4, 0.7),
    ("Dropout<float>, float, float, true", 8, 0.9),
    ("Dropout<float>, BFloat16, BFloat16, true", 4, 0.9),
]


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
    print("Building for sm_90", flush=True)
    settings = {"TORCH_CUDA_ARCH_LIST": "9.0+PTX", "NVCC_APPEND_FLAGS": "-Xptxas -v"}
    return run(sys.executable, "setup.py", "build_ext", "--inplace", TORCHRAND_CUDA="1", **settings)


def unpack(folder: Path) -> str:
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(COPY)
    return (folder / "log").read_text()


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


def inner_loop(sass: str) -> float:
    """Instructions for each 16 bytes stored, on the shortest way round the loop that stores them.

    The rare branches, for tails and ties, are the longer ways.
    """
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    jumps = {at: int(m[1], 16) for at, text in code if (m := re.search(r"BRA.*0x(\w+)", text))}
    stores = [at for at, text in code if "STG.E.128" in text]
    loops = {at: sum(to <= store < at for store in stores) for at, to in jumps.items()}
    return min(_shortest(code, jumps, end) / count for end, count in loops.items() if count)


def _shortest(code: list[tuple[int, str]], jumps: dict[int, int], end: int) -> float:
    cost = {jumps[end]: 0}
    for at, text in code:
        if at not in cost or at >= end or "CALL" in text:
            continue
        falls = at not in jumps or text.startswith("@") or re.search(r"BRA\S* !?U?P", text)
        for to in [at + 16] * bool(falls) + [jumps.get(at, at)]:
            if to > at:
                cost[to] = min(cost.get(to, 10**9), cost[at] + 1)
    return cost.get(end, 10**9) + 1


def main() -> None:
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(ROOT, COPY, ignore=shutil.ignore_patterns(".*", "build", "*.so", "_cuda.json"))

    log = unpack(Path(sys.argv[1])) if sys.argv[1:] else build()
    state = cuda_state()
    expect(state == "ready", "it builds, links and loads", state)
    tested = run(sys.executable, "-m", "pytest", "-v", "tests/test_build.py")
    alone = "[_cuda.abi3.so] PASSED" in tested and "stands_alone PASSED" in tested
    expect(alone, "it needs neither torch nor a CUDA runtime, and exports one name", tested)

    ptx = cuobjdump("-ptx")
    # Without a rounding mode, ptxas may fuse a multiply and an add.
    inexact = re.findall(r"\S*\.(?:approx|ftz|full)\b\S*|\b(?:add|sub|mul|mad)\.f(?:32|64)", ptx)
    expect("fma.rn.f32" in ptx and not inexact, "the PTX is exact", set(inexact))

    spills = re.findall(r"properties for (\S+)\n.*?(\d+) bytes spill stores", log)
    spilled = demangled("\n".join(name for name, size in spills if size != "0"))
    expect(spills and not spilled, f"none of {len(spills)} functions spills", spilled)

    kernels = demangled(cuobjdump("-sass")).split("Function : ")
    for name, moved, share in BUDGETS:
        (sass,) = (kernel for kernel in kernels if kernel.startswith(f"void dense_kernel<{name}>"))
        count, budget = inner_loop(sass) / (8 if "16" in name else 4), 39 * moved / 4 / share
        verdict = "within" if count <= budget else "OVER"
        print(f"{name}: {count:.1f} instructions an element, {verdict} its budget of {budget:.0f}")


if __name__ == "__main__":
    main()
