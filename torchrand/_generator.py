"""The Generator: a key that advances."""

from __future__ import annotations

import secrets
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from . import _checks, _gpu, _keys, _private, _replay, _tracing
from ._checks import Device

# One lock for all: it is held for two small tensor operations, and a Generator stays picklable.
_lock = threading.RLock()
_alive: weakref.WeakSet[Generator] = weakref.WeakSet()


def _worker_seed() -> int | None:
    """What differs between DataLoader workers, and between epochs."""
    worker = torch.utils.data.get_worker_info()
    return None if worker is None else worker.seed


def _before_compiled_use(state: Tensor, _: Tensor) -> None:
    """Compiled code has only the state, from which its Generator is found if that matters."""
    owners = []
    if _replay.is_watching() or _worker_seed() is not None:
        owners = [each for each in list(_alive) if each._state.data_ptr() == state.data_ptr()]
    if any(each._worker != _worker_seed() for each in owners):
        raise RuntimeError(
            "torchrand: this Generator was copied into a DataLoader worker: seed it there"
        )
    _replay.before_use(owners[0] if owners else None)


_guard = _tracing.define_effect("_guard(Tensor state, Tensor anchor)", _before_compiled_use)


class Generator:
    """A seed and an offset into its stream. A draw of n elements uses the next n positions.

    It serves tensors on every device; `device` is only where its state lives.
    """

    def __init__(
        self, seed: int | None = None, offset: int = 0, *, device: Device | None = None
    ) -> None:
        seed = secrets.randbits(64) if seed is None else seed
        halves = (
            _keys.signed("Generator", "seed", seed),
            _keys.signed("Generator", "offset", offset),
        )
        self._adopt(_keys.key(*halves, device=device))

    def _adopt(self, state: Tensor) -> Generator:
        with torch.inference_mode(False):  # or the state could not advance outside that mode
            self._state = state.clone()
        self._worker = _worker_seed()  # in which it was last seeded
        _alive.add(self)
        return self

    def _store(self, state: Tensor) -> None:
        """A compiled backward may still need the old tensor, but a CUDA graph needs its address."""
        if self._state.is_cpu and not state.is_inference() and not _private.is_special(state):
            self._state = state
        else:
            with _private.no_transforms():
                self._state.copy_(state)

    @staticmethod
    def _of(state: Tensor) -> Generator:
        return Generator.__new__(Generator)._adopt(state)

    @property
    def device(self) -> torch.device:
        return self._state.device

    def to(self, device: Device) -> Generator:
        """Moves the state, and returns this Generator."""
        state = self._state.to(_checks.as_device("Generator.to", "device", device))
        return self if state is self._state else self._adopt(state)

    def manual_seed(self, seed: int) -> Generator:
        """Starts the stream of `seed` from offset 0."""
        return self.set_state(_keys.key(_keys.signed("Generator.manual_seed", "seed", seed)))

    def seed(self) -> int:
        """Reseeds from the system's entropy, and returns the seed."""
        return self.manual_seed(secrets.randbits(64)).initial_seed()

    def initial_seed(self) -> int:
        """The seed, in [0, 2**64)."""
        return int(self.get_state()[0]) % 2**64

    def get_offset(self) -> int:
        """The next position, in [0, 2**64)."""
        return int(self.get_state()[1]) % 2**64

    def set_offset(self, offset: int) -> Generator:
        offset = _keys.signed("Generator.set_offset", "offset", offset)
        with _lock:
            state = self.get_state()
            state[1].fill_(offset)
            return self.set_state(state)

    def get_state(self) -> Tensor:
        """A copy of the state, which is a key."""
        if torch.compiler.is_dynamo_compiling():
            _guard(self._state, _tracing.anchor())
            return self._state.clone()
        with _lock:
            _replay.before_use(self)
            return self._state.clone()

    def set_state(self, state: Tensor) -> Generator:
        state = _keys.as_key("Generator.set_state", "state", state)
        if state.dim() != 1:
            shape = tuple(state.shape)
            raise _checks.bad_value("Generator.set_state", "state", "have shape (2,)", shape)
        with _lock:
            _replay.before_use(self)
            state = _gpu.moved("Generator.set_state", state, self.device)
            self._store(_private.unwrapped(state.clone()))
            self._worker = _worker_seed()
        return self

    def reserve(self, n: int) -> Tensor:
        """The key for the next `n` elements. The offset grows by `n` rounded up to 8."""
        step = (_checks.as_count("Generator.reserve", "n", n) + 7) // 8 * 8
        if _private.exporting():
            raise RuntimeError("torchrand: an exported program cannot move a Generator: pass a key")
        if torch.compiler.is_dynamo_compiling():
            _guard(self._state, _tracing.anchor())
            key, self._state = _tracing.advance(self._state, step)  # a write would reach backward
            return key
        if _private.jit_tracing() or _private.fx_tracing():
            raise RuntimeError("torchrand: tracing would freeze a Generator: pass a key")
        with _lock:
            _replay.before_use(self)
            worker = _worker_seed()
            if worker not in (None, self._worker):  # every worker got the same copy
                self.set_state(_keys.fold_in(self._state, worker or 0))
            key, following = _tracing.advance(self._state, step)
            self._store(following)
        return key

    def split(self, num: int = 2) -> list[Generator]:
        """`num` independent Generators. This one advances by 8."""
        num = _checks.as_count("Generator.split", "num", num)
        return [Generator._of(state) for state in _keys.split(self.reserve(8), num)]

    def fold_in(self, data: int) -> Generator:
        """An independent Generator for each value of `data`. This one does not advance."""
        data = _keys.signed("Generator.fold_in", "data", data)
        return Generator._of(_keys.fold_in(self.get_state(), data))

    # Plain integers, so that a stored Generator opens anywhere and shares no memory with another.
    def __getstate__(self) -> dict[str, Any]:
        seed, offset = self.get_state().tolist()
        return {"format": 1, "seed": seed, "offset": offset, "device": str(self.device)}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored["format"] != 1:
            raise ValueError(f"this Generator has format {stored['format']}: upgrade torchrand")
        device = torch.device(stored["device"])
        if device.type == "cuda" and (
            _gpu.problem or (device.index or 0) >= torch.cuda.device_count()
        ):
            device = torch.device("cpu")  # which draws the same values
        self._adopt(_keys.key(stored["seed"], stored["offset"], device=device))
        self._worker = None

    def __repr__(self) -> str:
        where = "" if self._state.is_cpu else f", device='{self.device}'"
        return f"torchrand.Generator(seed={self.initial_seed()}, offset={self.get_offset()}{where})"


Generator.__module__ = "torchrand"  # the name that pickles carry
torch.serialization.add_safe_globals([Generator])
