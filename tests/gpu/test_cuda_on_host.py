"""The CUDA kernels and their launch arithmetic, run on the host under the sanitizers."""

import platform
import shutil
import subprocess

import pytest
from helpers import ROOT
from native_build import SANITIZE, build, fuzz, target_object

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("sanitized")]
DRIVER = ["-c", "tests/native/cuda_on_host.cpp"]


def against_the_cpu(driver, *arguments):
    return fuzz("cuda_on_host", [driver, target_object("portable", SANITIZE)], SANITIZE, arguments)


def test_it_gives_the_bits_of_the_cpu():
    result = against_the_cpu(build("cuda.o", [*SANITIZE, *DRIVER]), 120)
    assert "cuda_on_host matches portable" in result.stdout, result.stdout + result.stderr


def test_the_short_division_is_exact_wherever_it_is_used():
    fast = ["-O2", *["-mfma"] * (platform.machine() == "x86_64"), "tests/native/quotient.cpp"]
    printed = subprocess.check_output([build("quotient", fast)], text=True)
    assert printed == f"0 of {3 * (9 * 2**23 + 1)} are wrong\n"


# file, right, wrong, what the run must say
FAULTS = [
    ("sweep.h", "start - 1) / sweep.turn_step + 1", "start) / sweep.turn_step", "values differ"),
    ("transfer.h", "min(size - index, N)", "min(size - index + 1, N)", "AddressSanitizer"),
    ("words.h", "x.b = x.d;", "x.b = x.c;", "values differ"),
    ("sweep.h", "index_ += sweep_.index_step", "index_ = int(index_ + sweep_.index_step)", "2^32"),
]


@pytest.mark.parametrize(("file", "right", "wrong", "report"), FAULTS)
def test_it_catches_a_planted_fault(file, right, wrong, report, tmp_path):
    shutil.copytree(ROOT / "csrc/cuda", tmp_path / "cuda")
    path = tmp_path / "cuda" / file
    assert path.read_text().count(right) == 1
    path.write_text(path.read_text().replace(right, wrong))
    bernoulli = 0
    driver = build("faulty.o", [*SANITIZE, "-iquote", tmp_path, f"-DTR_ONLY={bernoulli}", *DRIVER])
    result = against_the_cpu(driver, 120, bernoulli)
    assert result.returncode != 0 and report in result.stdout + result.stderr
