"""A GPU that tests/emulator stands in for. DLPack is made to report CPU tensors as being on it."""

import contextlib
import copy
import ctypes
from unittest import mock

import torch
from helpers import ROOT
from native_build import build

from torchrand import Generator
from torchrand._kernels import native
from torchrand._sources import fresh_keys, tracing

PTX = ROOT / "build/cuda-check/objects/kernels.ptx"
LOCKSTEP, FORWARD, BACKWARD = range(3)  # the orders of tests/emulator/machine.h
READ = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_int32))
STREAM = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p)
)
CAPSULE = b"dlpack_exchange_api"


class State(ctypes.Structure):
    """As `Emulator` in tests/emulator/runtime.cpp."""

    _fields_ = (
        *[(name, ctypes.c_int) for name in ("order", "capturing", "launches", "device")],
        ("stream", ctypes.c_void_p),
        ("kernel", ctypes.c_char * 1024),
        ("blocks", ctypes.c_int64),
        ("threads", ctypes.c_int64),
    )


def library():
    """The objects that nvcc made of the CUDA library, linked with the emulator for a runtime."""
    assert PTX.exists(), "run these tests with make cuda-check"
    options = ["-march=native", "-fno-strict-aliasing", "-fPIC", "-shared"]
    options += ["-Wl,--wrap=dlopen,--wrap=dlsym,--no-undefined"]
    return build(
        "emulator.so", [*options, "tests/emulator/runtime.cpp", *sorted(PTX.parent.glob("*.o"))]
    )


class Gpu:
    """Calling it gives a copy of a tensor that is on GPU 1."""

    def __init__(self):
        self.library, self.has_every_tensor = ctypes.CDLL(library()), False
        self.state = State.in_dll(self.library, "emulator")
        self.state.order = self.state.capturing = self.state.launches = self.state.device = 0
        self.library.load_ptx(bytes(PTX))
        self.generator = torch.Generator()
        self.streams, self.current, self.allocators = {(2, 1): 0x5000}, 1, []

        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(
            native.TORCH.dlpack_exchange_api, CAPSULE
        )
        self.table = (ctypes.c_void_p * 7).from_buffer_copy(ctypes.string_at(address, 56))
        self.real_read, self.read = READ(self.table[5]), READ(self._read)
        self.table[5] = ctypes.cast(self.read, ctypes.c_void_p)
        self.stream = STREAM(self._stream)
        self.table[6] = ctypes.cast(self.stream, ctypes.c_void_p)
        self.names = copy.copy(native.TORCH)
        self.names.dlpack_exchange_api = capsule(("PyCapsule_New", ctypes.pythonapi))(
            self.table, CAPSULE, None
        )
        self.names.current_gpu = lambda: self.current
        self.names.empty, self.names.empty_on_gpu = self._empty, self._empty_on_current

    def random_key(self, generator, device):
        """Stands in for stock's draw of a key on this GPU, which has a generator of its own."""
        if torch.device(device).type == "cpu":
            return tracing.random_key(generator, device)
        assert (generator, device) == (None, torch.device("cuda", 1))
        return self(tracing.random_key(self.generator, "cpu"))

    def use(self, serves):
        table = ctypes.c_char.in_dll(self.library, "emulated_gpu")
        native.entry.use_gpu(ctypes.addressof(table), serves)

    @contextlib.contextmanager
    def for_everything(self):
        """Has both Python and the entry take every tensor to be on the GPU."""
        answers = {"is_cpu": property(lambda _: False), "is_cuda": property(lambda _: True)}
        on_gpu = mock.patch.multiple(torch.Tensor, **answers)
        updating = mock.patch.object(native.entry, "update", self._update)
        without_streams = mock.patch.object(Generator, "_follow_stream", lambda _: None)
        with on_gpu, updating, without_streams, mock.patch.object(self, "has_every_tensor", True):
            yield

    def _update(self, calls, written, is_checked, update=native.entry.update):
        """AdamW's counts of steps stay on the CPU."""
        for *_, settings in calls:
            for step in getattr(settings, "steps", ()):
                step.is_on_host = True
        return update(calls, written, is_checked)

    def __call__(self, tensor):
        tensor = tensor.clone()
        tensor.is_marked = True
        return tensor

    def _empty(self, size, dtype, device):
        self.allocators.append("general")
        return self(torch.empty(getattr(size, "shape", size), dtype=dtype))

    def _empty_on_current(self, sizes, strides, dtype):
        self.allocators.append("current")
        return self(torch.empty_strided(sizes, strides, dtype=dtype))

    def _stream(self, kind, index, found):
        found[0] = self.streams[kind, index]
        return 0

    def _read(self, tensor, words):
        status = self.real_read(tensor, words)
        if hasattr(tensor, "is_marked") or (
            self.has_every_tensor and not hasattr(tensor, "is_on_host")
        ):
            words[2], words[3] = 2, 1  # kDLCUDA, and the index
        return status


@contextlib.contextmanager
def emulated_gpu():
    gpu = Gpu()
    native.entry.use_torch(gpu.names)
    gpu.use(lambda index: True)
    try:
        with mock.patch.object(fresh_keys, "random_key", gpu.random_key):
            yield gpu
    finally:
        native.entry.use_torch(native.TORCH)
        native.entry.use_gpu(0, None)
