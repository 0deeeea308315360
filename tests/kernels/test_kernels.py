"""The torch-free CPU kernels on seeded hostile draws: sanitized, with clang, and emulated."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig

import pytest
from native_build import SANITIZE, build, fuzz, fuzz_program, run_in_bochs, target_object
from torch.utils import cpp_extension

import torchrand as tr

pytestmark = pytest.mark.full
BEST = tr.info()["cpu_paths"][0]
ARM = "aarch64-linux-gnu-g++"
without_avx512 = pytest.mark.skipif(BEST == "avx512", reason="this CPU runs AVX-512 itself")


def needs(*programs):
    missing = not all(map(shutil.which, programs)) or platform.machine() != "x86_64"
    return pytest.mark.skipif(
        missing and not os.environ.get("CI"), reason=f"needs x86-64 and {programs}"
    )


def assert_matches(target, result):
    assert f"{target} matches portable" in result.stdout, result.stdout + result.stderr


def assert_matches_this_cpu(target, emulated, cases):
    """Each build compares with its own portable path, and prints a digest of all the values."""
    assert_matches(target, emulated)
    native = fuzz("portable", [target_object("portable", ["-O1"])], ["-O1"], [cases])
    assert f"digest {native.stdout.split()[-1]}" in emulated.stdout


@pytest.mark.xdist_group("sanitized")
@pytest.mark.skipif(BEST == "portable", reason="this CPU has no vector path")
def test_under_the_sanitizers():
    objects = [target_object(target, SANITIZE) for target in (BEST, "portable")]
    assert_matches(BEST, fuzz(BEST, objects, SANITIZE, [80]))


@needs("clang++")
@pytest.mark.xdist_group("compilers")
def test_clang_gives_the_bits_of_the_default_compiler():
    target_object("avx512", ["-O0"], "clang++")  # whatever this CPU has, it must compile
    objects = [target_object(BEST, compiler="clang++"), target_object("portable", ["-O1"])]
    assert_matches(BEST, fuzz(BEST, objects, ["-O1"], [150]))


@needs(ARM, "qemu-aarch64")
@pytest.mark.xdist_group("compilers")
def test_neon_gives_the_bits_of_this_cpu():
    objects = [target_object("neon", compiler=ARM), target_object("portable", ["-O1"], ARM)]
    emulated = fuzz("neon", objects, ["-O1", "-static"], [40], ARM, ["qemu-aarch64"])
    assert_matches_this_cpu("neon", emulated, 40)


@pytest.mark.parametrize(
    "source", ["neon", "portable", "cpu/targets.cpp", "ops/cpu.cpp", "ops/entry.cpp"]
)
def test_it_compiles_for_apple_silicon(source):
    """Zig has clang, with the headers of macOS and of its C++ library. Nothing is linked or run."""
    zig = f"{sys.executable} -m ziglang c++ -target aarch64-macos.14.0"
    if "." not in source:
        output = target_object(source, ["-O0", "-Werror"], zig)
    else:
        headers = cpp_extension.include_paths()[0], sysconfig.get_path("include")
        options = [*[f"-isystem{path}" for path in headers], "-DPy_LIMITED_API=0x030A0000"]
        output = build("apple.o", [*options, "-O0", "-Werror", "-c", f"csrc/{source}"], zig)
    assert output.read_bytes()[:8] == bytes.fromhex("cffaedfe0c000001")  # Mach-O, for arm64


@without_avx512
@needs("bochs")
@pytest.mark.xdist_group("compilers")
def test_avx512_gives_the_bits_of_this_cpu(tmp_path):
    objects = [target_object("avx512"), target_object("portable", ["-O1"])]
    program = fuzz_program("avx512", objects, ["-O1", "-static", "-DTR_BOCHS"])
    assert_matches_this_cpu("avx512", run_in_bochs(program, 20, tmp_path), 20)


@without_avx512
@pytest.mark.xdist_group("compilers")
def test_the_geometry_of_avx512_on_any_cpu():
    """The address sanitizer cannot run in Bochs, so it gets a stand-in with the same lanes."""
    quick = ["-O0", "-fsanitize=address", "-Wno-psabi"]
    wide = build("wide.o", [*quick, "-include", "tests/native/wide.h", "-c", "csrc/cpu/target.cpp"])
    assert_matches("wide", fuzz("wide", [wide, target_object("portable", ["-O1"])], quick, [25]))


def test_a_gpus_short_division_is_exact_wherever_it_is_used():
    fast = ["-O2", *["-mfma"] * (platform.machine() == "x86_64"), "tests/native/quotient.cpp"]
    printed = subprocess.check_output([build("quotient", fast)], text=True)
    assert printed == f"0 of {3 * (9 * 2**23 + 1)} are wrong\n"
