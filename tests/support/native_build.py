"""Compiles the torch-free test programs of tests/native, into build/tests."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess

import compiler_flags as flags
from helpers import ROOT

import torchrand as tr

SANITIZE = ["-O0", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def build(name, arguments, compiler=flags.CXX):
    """The output of a compiler run, which is reused until a source or an argument changes."""
    sources = sorted(
        [*ROOT.glob("csrc/*/*"), *ROOT.glob("tests/native/*"), *ROOT.glob("tests/emulator/*")]
    )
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


def fuzz_program(candidate, objects, options, compiler=flags.CXX):
    """tests/native/fuzz.cpp, linked with `objects`."""
    source = [*options, f"-DTR_CANDIDATE={candidate}", "-c", "tests/native/fuzz.cpp"]
    return build("fuzz", [*options, build("fuzz.o", source, compiler), *objects], compiler)


def fuzz(candidate, objects, options, arguments, compiler=flags.CXX, runner=()):
    program = fuzz_program(candidate, objects, options, compiler)
    return subprocess.run([*runner, program, *map(str, arguments)], capture_output=True, text=True)


def run_in_bochs(program, argument, folder):
    """Runs a static program on an emulated Skylake-X. Neither qemu nor valgrind has AVX-512."""
    cylinder = 16 * 63 * 512  # Bochs takes only disks of whole cylinders
    image = program.read_bytes()
    image += bytes(-len(image) % cylinder)
    (folder / "disk").write_bytes(image)
    macros = [f"-DSECTORS={len(image) // 512}", f'-DARGUMENT="{argument}"']
    flat = ["-nostdlib", "-static", "-Wl,--oformat=binary,--entry=0"]
    shutil.copy(build("rom", [*macros, *flat, "tests/native/bare_metal.S"]), folder / "rom")
    settings = [
        "cpu: model=corei7_skylake_x, reset_on_triple_fault=0",
        "megs: 256",
        "romimage: file=rom",
        "ata0-master: type=disk, path=disk",
        "port_e9_hack: enabled=1",
        "display_library: term",  # Debian's bochs-term, which needs no screen and opens no port
        "sound: driver=dummy",
        "panic: action=fatal",
    ]
    return subprocess.run(
        ["bochs", "-q", "-f", os.devnull, *settings],
        input="continue\n",  # Debian's build starts in its debugger
        cwd=folder,
        env={**os.environ, "TERM": "dumb"},
        capture_output=True,
        text=True,
        timeout=600,
    )


@functools.cache
def _probe():
    target = flags.target_flags(tr.info()["cpu_paths"][0])
    library = ctypes.CDLL(
        build("probe.so", [*target, "-O0", "-shared", "-fPIC", "tests/native/probe.cpp"])
    )
    library.maths.restype = library.feed.restype = library.share_of_margin.restype = ctypes.c_double
    library.is_ruled_out.restype = ctypes.c_bool
    return library


def maths(name, wide, x):
    return _probe().maths(name.encode(), wide, ctypes.c_double(x))


def feed(name, params, words, *, wide=False, rest=0, halfword=0):
    """A sampler's (value, accepted) for a column: `words` maps j to word j, else `rest`."""
    column = (ctypes.c_uint32 * 65)(*[words.get(j, rest) for j in range(64)], halfword)
    numbers, accepted = (ctypes.c_double * 4)(*params), ctypes.c_bool()
    value = _probe().feed(name.encode(), wide, numbers, column, ctypes.byref(accepted))
    return value, accepted.value


def accepted_share(name, params, u):
    """The count that proposal u gives, and the share of heights at which it is accepted."""
    column, accepted = (ctypes.c_uint32 * 65)(0, u), ctypes.c_bool()
    arguments = name.encode(), True, (ctypes.c_double * 4)(*params), column, ctypes.byref(accepted)
    low, high = 0, 2**32
    for _ in range(26):
        column[0] = middle = (low + high) // 2
        count = _probe().feed(*arguments)
        low, high = (middle, high) if accepted else (low, middle)
    return count, high / 2**32


def share_of_margin(*numbers):
    return _probe().share_of_margin(*map(ctypes.c_double, numbers))


def is_ruled_out(input, lead, words, temperature=None):
    """Of logits, or of weights with no temperature. `words` are the first, and first rare one."""
    column = (ctypes.c_uint32 * 65)(words[0], *[words[1]] * 64)
    numbers = ctypes.c_double(temperature or 0), ctypes.c_float(input), ctypes.c_float(lead)
    return _probe().is_ruled_out(temperature is not None, *numbers, column)
