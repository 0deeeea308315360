"""Builds the CUDA library with nvcc alone. It holds its own runtime, and nothing of torch's."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import build_settings
import compiler_flags
import cuda_architectures
import cuda_toolkit
import torch
from cuda_toolkit import Toolkit, Unusable

SOURCES = Path(__file__).resolve().parents[1] / "csrc"
LIBRARY, NOTE = "_cuda.abi3.so", "_cuda.json"
SHARDS = 4  # the samplers are dealt out to this many files, which compile in parallel


def build(package: Path, work: Path) -> None:
    """Puts into `package` the library, and a note of what was built or else of why nothing was."""
    (package / LIBRARY).unlink(missing_ok=True)
    (package / NOTE).unlink(missing_ok=True)
    try:
        if build_settings.cuda() == "0":
            raise Unusable("it was built with TORCHRAND_CUDA=0")
        if torch.version.hip and not build_settings.cuda():
            raise Unusable("it was built beside a torch for ROCm, whose GPUs draw through the CPU")
        toolkit = cuda_toolkit.find()
        architectures = cuda_architectures.choose(toolkit)
        shutil.copy(_library(toolkit, architectures, work), package / LIBRARY)
        note = {"architectures": ";".join(architectures), "toolkit": toolkit.release}
        said = f"CUDA {toolkit.release} kernels for {note['architectures']}"
    except Unusable as error:
        note, said = {"problem": str(error)}, f"no CUDA kernels: {error}"
        if build_settings.cuda() in ("1", "pypi"):
            raise SystemExit(f"torchrand: {said}") from None
        if not build_settings.cuda() and torch.version.cuda and cuda_architectures.visible():
            cure = "This machine has a GPU. To build without its kernels, set TORCHRAND_CUDA=0"
            raise SystemExit(f"torchrand: {said}\n{cure}") from None
    print(f"torchrand: {said}", file=sys.stderr)
    (package / NOTE).write_text(json.dumps(note))


def _library(toolkit: Toolkit, architectures: list[str], work: Path) -> Path:
    """Compiles and links, unless `work` holds what the same sources and commands gave."""
    nvcc = [str(toolkit.nvcc), "-Wno-deprecated-gpu-targets"]
    nvcc += ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
    common = [*nvcc, *compiler_flags.NVCC, *cuda_architectures.flags(architectures)]
    common += ["-Xcompiler=-fPIC", f"-I{SOURCES}", f"-DTR_SHARDS={SHARDS}", "-x", "cu", "-c"]
    units = {f"{i}.o": [f"-DTR_SHARD={i}", f"{SOURCES}/cuda/shard.cu"] for i in range(SHARDS)}
    units["table.o"] = [f"{SOURCES}/ops/cuda.cpp"]

    work = work.resolve()
    library = work / f"{_digest(toolkit, common)}.so"
    if library.exists():
        return library
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    common.append(f"--threads={max(1, build_settings.jobs() // SHARDS)}")
    with ThreadPoolExecutor(build_settings.jobs()) as pool:
        list(pool.map(lambda name: _run([*common, *units[name], "-o", name], work), units))

    # If the runtime's symbols were exported, its calls and those of torch's could reach each other.
    (work / "exports").write_text("{ global: torchrand_gpu; local: *; };\n")
    link = ["-shared", "--no-device-link", "--cudart=static", *toolkit.link_flags, "-lstdc++"]
    link += ["-Xlinker=--version-script=exports,--no-undefined"]
    _run([*nvcc, *units, *link, "-o", "linked"], work)
    return (work / "linked").rename(library)


def _digest(toolkit: Toolkit, command: list[str]) -> str:
    paths = [Path(__file__), *sorted(SOURCES.glob("*/*"))]
    for_cpu = [path for path in paths if path.parent.name in ("cpu", "ops")]
    read = [path for path in paths if path not in for_cpu or path.stem in ("cuda", "gpu")]
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NVCC_"))
    inputs = [toolkit, command, settings, [path.read_bytes() for path in read]]
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def _run(command: list[str], work: Path) -> None:
    result = subprocess.run(
        command, cwd=work, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    with (work / "log").open("a") as log:
        for file in sys.stdout, log:
            print(f"{' '.join(command)}\n{result.stdout}", end="", file=file, flush=True)
    if result.returncode:
        errors = [line for line in result.stdout.splitlines() if "error" in line or "fatal" in line]
        first = " ".join(errors[0].split()) if errors else f"status {result.returncode}"
        raise Unusable(f"their compilation failed ({first})")
