"""The built library, and importing it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, python

import torchrand as tr

PACKAGE = Path(tr.__file__).parent
CUDA_LIBRARY = PACKAGE / "_kernels/_cuda.abi3.so"
needs_nm = pytest.mark.skipif(not shutil.which("nm"), reason="needs nm")


def symbols(path, *options):
    listing = subprocess.check_output(["nm", "-C", *options, path], text=True)
    return [re.split(r"\s+(\w) ", " " + line, maxsplit=1)[1:] for line in listing.splitlines()]


@needs_nm
@pytest.mark.parametrize("library", sorted(PACKAGE.rglob("*.so")), ids=lambda path: path.name)
def test_no_unstable_symbol_and_no_inexact_maths(library):
    needed = [name.split("@")[0] for _, name in symbols(library, "-u")]
    assert any(name.startswith("aoti_torch_") for name in needed) == (library != CUDA_LIBRARY)
    assert not [name for name in needed if re.search(r"\b(c10|at|torch)::", name)]
    # Of Python's underscored names, these are the ones in its stable ABI.
    stable = r"_Py_(Dealloc|\w+Struct|EllipsisObject|IncRef|DecRef)"
    assert not [n for n in needed if n.startswith("_Py") and not re.fullmatch(stable, n)]
    assert not [
        name
        for name in needed
        if re.fullmatch(r"(log|exp|pow|sin|cos|tan|erf|lgamma)\w{0,3}", name)
    ]


@needs_nm
@pytest.mark.skipif(not CUDA_LIBRARY.exists(), reason="the CUDA kernels are not built")
def test_the_cuda_library_stands_alone():
    assert [name for _, name in symbols(CUDA_LIBRARY, "-D", "--defined-only")] == ["torchrand_gpu"]
    assert not [n for _, n in symbols(CUDA_LIBRARY, "-D", "-u") if re.match("_*(cu|Py)", n)]
    headers = subprocess.check_output(["objdump", "-p", CUDA_LIBRARY], text=True)
    needed = re.findall(r"NEEDED +(\S+)", headers)
    assert needed and not [name for name in needed if re.search("cuda|torch|c10|python", name)]


@needs_nm
def test_no_target_shares_a_function_with_another():
    """The linker keeps one copy of a shared inline function, and it might be the AVX-512 one."""
    objects = list(ROOT.glob("build/temp*/*/csrc/cpu/target.o"))
    if not objects:
        pytest.skip("the build's objects are not here")
    for path in objects:
        shared = [name for kind, name in symbols(path, "--defined-only") if kind in "TW"]
        own = f"torchrand::{path.parents[2].name}::"
        assert shared and not [n for n in shared if own not in n and n != "__clang_call_terminate"]


def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "torchrand", ignore=shutil.ignore_patterns("*.so"))
    assert "make build" in python("-c", "import torchrand", cwd=tmp_path).stderr


def test_the_cpu_path_can_be_chosen():
    script = """if True:
        import importlib, os
        from torchrand._kernels import native
        print(native.cpu_path)
        for os.environ["TORCHRAND_CPU"] in "", "sse":
            print(importlib.reload(native).cpu_path)
    """
    result = python("-c", script, TORCHRAND_CPU="portable")
    assert result.stdout.split() == ["portable", tr.info()["cpu_paths"][0]]
    assert "TORCHRAND_CPU='sse'" in result.stderr


def test_without_cuda_kernels_the_error_says_why_and_how_to_rebuild():
    problem = tr.info()["cuda"]
    if problem == "ready":
        pytest.skip("the CUDA kernels are here")
    cure = "Install a CUDA build of torch|driver" if CUDA_LIBRARY.exists() else "TORCHRAND_CUDA=1"
    with pytest.raises(RuntimeError, match=cure) as caught:
        tr.randn(3, device="cuda")
    assert problem in str(caught.value)
