"""Compiles the torch-free test programs of tests/native, into build/tests."""

import ctypes
import functools
import hashlib
import os
import subprocess

import compiler_flags as flags
from helpers import ROOT

import torchrand as tr

SANITIZE = ["-O0", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def build(name, arguments, compiler=flags.CXX):
    """The output of a compiler run, which is reused until a source or an argument changes."""
    sources = sorted([*ROOT.glob("csrc/*/*"), *ROOT.glob("tests/native/*")])
    command = [*compiler.split(), *flags.COMMON, *flags.WARNINGS, "-Icsrc", *map(str, arguments)]
    digest = hashlib.sha256(repr([command, [path.read_bytes() for path in sources]]).encode())
    output = ROOT / "build/tests" / f"{digest.hexdigest()[:12]}-{name}"
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        partial = output.with_suffix(f".{os.getpid()}")  # another worker may want the same file
        subprocess.run([*command, "-o", partial], cwd=ROOT, check=True)
        partial.rename(output)
    return output


def target_object(target, options=(), compiler=flags.CXX):
    arguments = [*flags.target_flags(target, compiler), *options, "-c", "csrc/cpu/target.cpp"]
    return build(f"{target}.o", arguments, compiler)


def fuzz(candidate, objects, options, arguments, compiler=flags.CXX, runner=()):
    """Runs tests/native/fuzz.cpp, linked with `objects`."""
    source = [*options, f"-DTR_CANDIDATE={candidate}", "-c", "tests/native/fuzz.cpp"]
    program = build("fuzz", [*options, build("fuzz.o", source, compiler), *objects], compiler)
    return subprocess.run([*runner, program, *map(str, arguments)], capture_output=True, text=True)


@functools.cache
def _probe():
    target = flags.target_flags(tr.info()["cpu_paths"][0])
    library = ctypes.CDLL(
        build("probe.so", [*target, "-shared", "-fPIC", "tests/native/probe.cpp"])
    )
    library.maths.restype = library.feed.restype = library.share_of_margin.restype = ctypes.c_double
    return library


def maths(name, wide, x):
    return _probe().maths(name.encode(), wide, ctypes.c_double(x))


def feed(name, params, words, *, wide=False, rest=0, halfword=0):
    """A sampler's (value, accepted) for a column: `words` maps j to word j, else `rest`."""
    column = (ctypes.c_uint32 * 65)(*[words.get(j, rest) for j in range(64)], halfword)
    numbers, accepted = (ctypes.c_double * 4)(*params), ctypes.c_bool()
    value = _probe().feed(name.encode(), wide, numbers, column, ctypes.byref(accepted))
    return value, accepted.value


def share_of_margin(*numbers):
    return _probe().share_of_margin(*map(ctypes.c_double, numbers))
