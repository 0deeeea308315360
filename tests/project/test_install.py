"""What an install builds, and what it says where the CUDA kernels cannot be built or run."""

import json
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import build_backend
import cuda_architectures
import cuda_build
import cuda_toolkit
import pytest
import torch
from helpers import ROOT, enabled, python
from native_build import build
from torch._subclasses import FakeTensorMode

import torchrand as tr
from torchrand import __main__ as report
from torchrand import _known_answers
from torchrand._arguments.devices import has_kernels
from torchrand._kernels import cuda, cuda_problems

CODES = {
    "11.8": "35 50 60 70 75 80 86 89 90",
    "12.4": "50 60 70 75 80 86 89 90",
    "12.8": "50 60 70 75 80 86 89 90 100 101 120",
    "13.0": "75 80 86 89 90 100 110 103 120 121",
}


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("TORCHRAND_CUDA", "TORCH_CUDA_ARCH_LIST", "CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Puts at CUDA_HOME an nvcc of some release, which answers questions and compiles nothing."""

    def make(release):
        nvcc = tmp_path / "toolkit/bin/nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(
            f"#!/bin/sh\ncase $1 in\n--version) echo 'tools, release {release}, V{release}.1';;\n"
            f"--list-gpu-code) printf 'sm_%s\\n' {CODES[release]};;\n"
            "*) echo 'host_config.h: error: unsupported GNU version'; exit 1;;\nesac\n"
        )
        nvcc.chmod(0o755)
        monkeypatch.setenv("CUDA_HOME", str(nvcc.parents[1]))
        return cuda_toolkit.find()

    return make


@pytest.fixture
def driver(tmp_path):
    """The environment of a process whose driver is a model, for CUDA 12.4 and with two GPUs."""
    macros = ["-DDRIVER_VERSION=12040", "-DCAPABILITIES=86,120"]
    model = build("driver.so", [*macros, "-shared", "-fPIC", "tests/native/model_driver.cpp"])
    shutil.copy(model, tmp_path / "libcuda.so.1")
    return {"LD_LIBRARY_PATH": str(tmp_path)}


@pytest.fixture
def kernels(tmp_path):
    """The folder of the kernels in a copy of the package, which Python finds from `tmp_path`."""
    ignore = shutil.ignore_patterns("_cuda.*")
    return (
        shutil.copytree(Path(tr.__file__).parent, tmp_path / "torchrand", ignore=ignore)
        / "_kernels"
    )


@pytest.mark.parametrize("hook", ["sdist", "wheel", "editable"])
def test_an_unsupported_platform_is_refused_before_torch_is_asked_for(hook, monkeypatch):
    requires = getattr(build_backend, f"get_requires_for_build_{hook}")
    assert "torch>=2.11" in requires()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"Windows.*WSL"):
        patch.setattr(sys, "platform", "win32")
        requires()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="free-threaded"):
        patch.setattr(sysconfig, "get_config_var", {"Py_GIL_DISABLED": 1}.get)
        requires()


def test_nvcc_is_taken_from_pypi_only_on_request(monkeypatch):
    assert cuda_toolkit.ON_PYPI not in build_backend.get_requires_for_build_wheel()
    monkeypatch.setenv("TORCHRAND_CUDA", "pypi")
    assert cuda_toolkit.ON_PYPI in build_backend.get_requires_for_build_wheel()
    monkeypatch.setenv("TORCHRAND_CUDA", "yes")
    with pytest.raises(SystemExit, match="0, 1, pypi or unset, not 'yes'"):
        build_backend.get_requires_for_build_wheel()


def test_a_toolkit_before_12_is_passed_over(toolkit):
    with pytest.raises(cuda_toolkit.Unusable, match=r"release 11\.8.*CUDA 12 or later"):
        toolkit("11.8")


@pytest.mark.parametrize(
    ("release", "gpus", "given", "expected"),
    [
        ("12.4", [], "", "7.5 8.0 9.0+PTX"),
        ("12.8", [], "", "7.5 8.0 9.0 10.0 12.0+PTX"),
        ("13.0", [], "", "7.5 8.0 9.0 10.0 12.0+PTX"),
        ("13.0", [(10, 3), (8, 6), (8, 6)], "native", "8.6 10.3+PTX"),
        ("13.0", [(7, 0), (9, 0)], "", "9.0+PTX"),
        ("12.4", [(7, 0), (12, 0)], "", "7.0 9.0+PTX"),
        ("13.0", [(9, 0)], "8.0 9.0a;12.1+PTX;", "8.0 9.0a 12.1+PTX"),
        ("13.0", [], "8.0;Ampere", "8.0 8.6+PTX"),
        ("12.4", [], "5.2 6.0 6.1 7.0 7.5 8.6+PTX", "7.0 7.5 8.6+PTX"),
        ("13.0", [], "Pascal;Volta;9.0", "9.0"),
        ("12.4", [(6, 1), (8, 6)], "", "8.6+PTX"),
    ],
)
def test_the_architectures(toolkit, monkeypatch, release, gpus, given, expected):
    monkeypatch.setattr(cuda_architectures, "visible", lambda: gpus)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", given)
    assert cuda_architectures.choose(toolkit(release)) == expected.split()


def test_architectures_that_are_too_old_are_named(toolkit, monkeypatch, capsys):
    found = toolkit("12.4")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "5.2;6.1+PTX;8.0")
    cuda_architectures.choose(found)
    assert "no CUDA kernels for 5.2 6.1+PTX" in capsys.readouterr().err
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "6.1")
    with pytest.raises(cuda_toolkit.Unusable, match=r"has only 6\.1.* 7\.0"):
        cuda_architectures.choose(found)


def test_a_gpu_that_the_toolkit_has_dropped(toolkit, monkeypatch):
    monkeypatch.setattr(cuda_architectures, "visible", lambda: [(7, 0)])
    with pytest.raises(cuda_toolkit.Unusable, match="use CUDA 12"):
        cuda_architectures.choose(toolkit("13.0"))


def test_architectures_become_flags():
    assert cuda_architectures.flags(["9.0a", "12.0+PTX"]) == [
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_120,code=sm_120",
        "-gencode=arch=compute_120,code=compute_120",
    ]
    with pytest.raises(cuda_toolkit.Unusable, match="'sm_90'"):
        cuda_architectures.flags(["sm_90"])


def test_the_visible_gpus_are_the_drivers(driver):
    script = "import cuda_architectures; print(cuda_architectures.visible())"
    assert python("-c", script, **driver).stdout.strip() == "[(8, 6), (12, 0)]"


def test_a_missing_toolkit_is_reported_and_not_fatal(kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/nonexistent")
    cuda_build.build(kernels, tmp_path / "work")
    said = python("-m", "torchrand", cwd=tmp_path).stdout
    assert "known answers are right" in said
    assert "/nonexistent/bin/nvcc" in said and "TORCHRAND_CUDA=pypi" in said


@pytest.mark.parametrize(
    ("torch_cuda", "setting", "fails"),
    [("13.0", "", True), ("13.0", "0", False), (None, "", False)],
)
def test_beside_a_gpu_that_torch_can_use_it_is_fatal(torch_cuda, setting, fails, driver, tmp_path):
    script = f"""if True:
        import pathlib, torch, cuda_build
        torch.version.cuda = {torch_cuda!r}
        cuda_build.build(pathlib.Path({str(tmp_path)!r}), pathlib.Path("work"))
    """
    result = python("-c", script, CUDA_HOME="/nonexistent", TORCHRAND_CUDA=setting, **driver)
    assert bool(result.returncode) == fails == ("set TORCHRAND_CUDA=0" in result.stderr)


def test_a_failed_compilation_is_fatal_only_on_request(toolkit, tmp_path, monkeypatch):
    toolkit("12.4")
    (tmp_path / cuda_build.LIBRARY).write_text("from an earlier build")
    cuda_build.build(tmp_path, tmp_path / "work")
    assert "unsupported GNU" in json.loads((tmp_path / cuda_build.NOTE).read_text())["problem"]
    assert not (tmp_path / cuda_build.LIBRARY).exists()
    monkeypatch.setenv("TORCHRAND_CUDA", "1")
    with pytest.raises(SystemExit, match="unsupported GNU"):
        cuda_build.build(tmp_path, tmp_path / "work")


def test_a_driver_older_than_the_toolkit_is_seen_without_starting_cuda(kernels, tmp_path, driver):
    (kernels / cuda_build.NOTE).write_text('{"architectures": "9.0", "toolkit": "13.0"}')
    script = """
import ctypes, torch
torch.version.cuda = "12.8"
import torchrand
print(torchrand.info()["cuda"])
print(ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "started").value)
"""
    problem, started = python("-c", script, cwd=tmp_path, **driver).stdout.splitlines()
    assert "CUDA 13.0" in problem and "only CUDA 12.4. Update the driver" in problem
    assert started == "0"


def test_a_driver_serves_every_toolkit_of_its_major_version_and_before(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for driver in [(12, 0), (13, 1), None]:
        assert cuda_problems.of_machine("12.9", driver) is None
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "Install a CUDA build of torch" in cuda_problems.of_machine("12.9", (13, 1))


@pytest.mark.parametrize(
    ("gpu", "built", "driver", "words"),
    [
        ((8, 9), "7.5;8.0", (12, 0), None),
        ((10, 3), "10.0f", (12, 9), None),
        ((9, 0), "9.0a", (12, 0), None),
        ((12, 0), "8.0;9.0+PTX", (12, 9), None),
        ((12, 0), "8.0;9.0+PTX", (12, 8), "cannot compile the PTX of CUDA 12.9. Update the driver"),
        ((12, 0), "8.0;9.0", (13, 0), "TORCH_CUDA_ARCH_LIST=12.0"),
        ((8, 0), "8.6+PTX", (13, 0), "built for 8.6+PTX"),
        ((10, 3), "10.0a+PTX", (13, 0), "TORCH_CUDA_ARCH_LIST=10.3"),
    ],
)
def test_which_gpus_a_build_serves(gpu, built, driver, words):
    problem = cuda_problems.of_gpu(gpu, built, "12.9", driver)
    assert words in problem if words else problem is None


def test_another_accelerator_hides_the_stream(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    assert cuda_problems.of_accelerator() is None
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mtia"))
    assert "accelerator is mtia" in cuda_problems.of_accelerator()


def test_a_launch_restores_the_context_and_creates_no_other(driver):
    script = """
import ctypes
model = ctypes.CDLL("libcuda.so.1")
current = ctypes.c_ssize_t.in_dll(model, "current")
contexts = ctypes.c_int.in_dll(model, "contexts")
for before in (0, 1, 2, 18):
    current.value, contexts.value = before, 0
    print(model.context_inside(1), current.value, contexts.value)
"""
    # From no context, GPU 0's, GPU 1's, and one of the program's own on GPU 1.
    expected = ["2 0 2", "2 1 2", "2 2 0", "18 18 0"]
    assert python("-c", script, **driver).stdout.splitlines() == expected


@pytest.fixture
def old_gpu(monkeypatch):
    """torch reports a GPU 0 that the kernels were built for, and a current GPU 1 that is older."""
    for name, value in {"problem": None, "architectures": "9.0", "toolkit": "12.8"}.items():
        monkeypatch.setattr(cuda, name, value)
    answers = {"is_available": True, "is_initialized": True, "device_count": 2, "current_device": 1}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (7, 0)].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["New", "Old"].__getitem__)
    cuda.gpu_problems.cache_clear()
    yield
    cuda.gpu_problems.cache_clear()


def test_a_gpu_with_no_kernels_is_refused_with_the_cure(old_gpu):
    assert cuda.problem_on(0) is None
    for device in ("cuda:1", "cuda"):
        with pytest.raises(RuntimeError, match=r"TORCH_CUDA_ARCH_LIST=7\.0"):
            tr.randn(3, device=device)
    assert "compute capability 7.0" in tr.info()["cuda"]
    stored = tr.Generator(5).__getstate__() | {"device": "cuda:1"}
    (generator := tr.Generator()).__setstate__(stored)
    assert (generator.device.type, generator.initial_seed()) == ("cpu", 5)


def test_enable_leaves_a_gpu_with_no_kernels_to_stock(old_gpu):
    with FakeTensorMode() as mode:
        x = torch.empty(3, device="meta")
    x.fake_device = torch.device("cuda", 1)
    with enabled(), mode, pytest.warns(UserWarning, match="draws of cuda tensors to stock"):
        torch.nn.functional.dropout(x)


def test_compiled_code_can_ask_which_gpus_are_served(monkeypatch):
    monkeypatch.setattr(cuda, "problem", None)
    monkeypatch.setattr(cuda, "gpu_problems", lambda: {1: "it is too old"})

    def served(x):
        return [x + has_kernels(torch.device("cuda", index)) for index in (0, 1)]

    assert torch.compile(served, fullgraph=True, backend="eager")(torch.tensor(0)) == [1, 0]


def test_the_report_fails_for_a_gpu_with_no_kernels(old_gpu, monkeypatch, capsys):
    on_cpu = _known_answers.wrong_on("cpu")
    monkeypatch.setattr(_known_answers, "wrong_on", lambda device: on_cpu)
    monkeypatch.setattr(report.fused, "can_launch", lambda device: True)
    assert report.main() == 1
    *_, first, attention, second = capsys.readouterr().out.splitlines()
    assert attention.split() == ["attention:", "fused"]
    assert "New (9.0): all" in first and "Old (7.0): NOT SERVED" in second


def test_the_known_answers_are_the_frozen_ones(device):
    frozen = json.loads((ROOT / "tests/fixtures/digests.json").read_text())
    assert {known for known, _ in _known_answers.ANSWERS.values()} <= set(frozen.values())
    assert _known_answers.wrong_on(device) == []


def test_the_report_fails_for_a_wrong_answer(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert report.main() == 0
    assert f"{tr.info()['cpu_path']} runs" in capsys.readouterr().out
    monkeypatch.setattr(tr, "dropout", lambda x, p, key: x)
    assert report.main() == 1
    assert re.search(r"18 of 21 known.*\n +WRONG: +bfloat16 dropout\n", capsys.readouterr().out)
    monkeypatch.setattr(tr, "categorical", lambda x, key: 1 / 0)
    assert report.main() == 1
    assert re.search(r"17 of 21.*categorical .ZeroDivisionError", capsys.readouterr().out, re.S)
