"""The Generator: a key that advances."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import secrets
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from .._arguments.devices import Device, as_device, has_kernels
from .._arguments.errors import bad_type, bad_value
from .._arguments.limits import MOST_OBJECTS
from .._arguments.memory import check_allocates
from .._arguments.numbers import as_count
from .._kernels import cuda
from .._kernels.native import entry, key_takers
from .._operators.launch import Key
from .._torch import private, tickets
from .._torch.dispatcher import hidden_from_dynamo
from . import detached, replay
from .keys import as_key, as_signed, fold_in, split
from .keys import key as make_key
from .tracing import define_key_operator, keys_for_rows, saved_key

# One lock serves all Generators, which so stay picklable. It is only ever held briefly.
_lock = threading.RLock()
# A fork waits for it, or the child could inherit it from a thread that it does not have.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
# Compiled code finds a Generator by its number.
_alive: weakref.WeakValueDictionary[int, Generator] = weakref.WeakValueDictionary()
_numbers = itertools.count()
# What a forward that cannot be replayed ran before, and the cure.
FIRST_GENERATOR = (
    "the program's first use of a generator",
    "Use torchrand.checkpoint, or make a torchrand.Generator before the forward",
)


def _worker_seed() -> int | None:
    """A DataLoader worker's seed, which differs between workers and epochs, or else None."""
    worker = get_worker_info()
    return None if worker is None else worker.seed


def _reserve_keys(anchor: Tensor, device: torch.device, number: Tensor, step: int) -> Tensor:
    with private.no_function_modes():
        generator = _alive[int(number)]
        return keys_for_rows(anchor, lambda: generator._advance(step)).to(device)


# It takes the lock and may replay, neither of which a CUDA graph could do.
_reserve_key = define_key_operator(
    "_reserve_key",
    ", Device device, Tensor number, SymInt step",
    _reserve_keys,
    torch.Tag.cudagraph_unsafe,
)


def _unwatched() -> contextlib.AbstractContextManager[object]:
    """Hides work on a state from dispatch modes. A selective checkpoint counts what it sees."""
    return private.no_dispatch_modes() if private.dispatch_modes() else contextlib.nullcontext()


def _as_tensor(key: Key) -> Tensor:
    """A key that its caller may change."""
    return key.clone() if isinstance(key, Tensor) else torch.tensor(key, device="cpu")


@functools.cache
def _prepare_torch() -> None:
    """These methods run at a graph break, where Dynamo would compile what they call."""
    for method in Generator._adopt, Generator.set_state, Generator._advance:
        hidden_from_dynamo(method)
    replay.follow_checkpoints()


class Generator:
    """A seed and an offset into its stream. A draw of n elements uses the next n positions.

    It serves tensors on every device. It pickles and copies, and threads may share it.

    An elementwise draw of n elements is exactly the draw from `key=reserve(n)`, whatever its
    parameters. It loads with `weights_only=True`, and one from a GPU opens on the CPU where that
    GPU is missing. `torch.distributed.checkpoint` saves one value for each name, so give each
    rank's own Generator its own name.

    A Generator that was copied into a DataLoader's worker folds in the worker's seed at its first
    draw, so that workers do not repeat each other. One that is made, seeded or derived there does
    not.

    Args:
        seed: An integer in [-2**63, 2**64). By default it comes from the system's entropy.
        offset: The position in the seed's stream at which the first draw starts.
        device: Where the state lives. Only a captured CUDA graph needs it on the GPU.

    Example:
        >>> generator = tr.Generator(7)
        >>> first = tr.randn(16, generator=generator)
        >>> generator
        torchrand.Generator(seed=7, offset=16)
        >>> torch.equal(first, tr.randn(16, key=tr.key(7)))
        True
    """

    _stream: torch.cuda.Stream | None = None  # on which a state on a GPU was last used

    def __init__(
        self, seed: int | None = None, offset: int = 0, *, device: Device | None = None
    ) -> None:
        seed = secrets.randbits(64) if seed is None else seed
        seed = as_signed("Generator", "seed", seed)
        self._adopt(make_key(seed, as_signed("Generator", "offset", offset), device=device))

    def _adopt(self, state: Tensor) -> Generator:
        self._worker = _worker_seed()  # in which it was last seeded
        _prepare_torch()
        number = next(_numbers)
        with torch.inference_mode(False):  # or the state could not advance outside that mode
            self._state = private.unwrapped(state.clone())
            with _unwatched(), private.no_transforms():
                self._number = torch.tensor([number], device="cpu")
        self._is_plain = self._state.is_cpu and not private.is_special(self._state)
        self._stream, self._set_at = None, detached.moment()
        self._follow_stream()
        _alive[number] = self
        return self

    def _follow_stream(self) -> None:
        """On a GPU, has the current stream wait for the one that last used the state."""
        state = self._state
        if not state.is_cuda or torch.compiler.is_compiling() or type(state) is not Tensor:
            return
        if not cuda.is_capturing(self.device):
            stream = torch.cuda.current_stream(self.device)
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
                with private.no_dispatch_modes(), private.no_transforms():
                    state.record_stream(stream)
            self._stream = stream

    def _step(self, step: int) -> Key:
        """Returns the state, and moves it on at its address, which is what a CUDA graph replays."""
        if self._is_plain:
            return entry.advance(self._state, step)
        self._follow_stream()
        with _unwatched(), private.no_transforms():
            key = self._state.clone()
            if step:
                self._state[1].add_(step)
        return key

    def _put(self, state: Key) -> None:
        self._follow_stream()
        with _unwatched(), private.no_transforms():
            self._state.copy_(_as_tensor(state))

    def _advance(self, step: int) -> Key:
        """The key of a draw of `step` positions. Every draw, eager or compiled, comes here."""
        with _lock:
            if step and (worker := _worker_seed()) not in (None, self._worker):
                self.set_state(fold_in(self._state, worker or 0))  # every worker got the same copy
            if private.backward_id() == -1 and not entry.may_be_replayed():
                return self._step(step)
            replay.refuse_unfollowed(*FIRST_GENERATOR)
            if step and private.backward_id() != -1 and not replay.is_replaying():
                detached.refuse_generator(self._set_at)
            ticket = tickets.take if step else tickets.peek
            return replay.recall(self, step, functools.partial(self._step, step), ticket)

    @staticmethod
    def _of(state: Tensor) -> Generator:
        return Generator.__new__(Generator)._adopt(state)

    @property
    def device(self) -> torch.device:
        """Where the state lives."""
        return self._state.device

    def to(self, device: Device) -> Generator:
        """Moves the state to `device`, and returns this Generator.

        Example:
            >>> tr.Generator(0).to("cpu").device
            device(type='cpu')
        """
        self._follow_stream()
        state = self._state.to(as_device("Generator.to", "device", device))
        return self if state is self._state else self._adopt(state)

    def manual_seed(self, seed: int) -> Generator:
        """Starts the stream of `seed` from offset 0, and returns this Generator.

        Example:
            >>> tr.Generator().manual_seed(3)
            torchrand.Generator(seed=3, offset=0)
        """
        return self.set_state(make_key(as_signed("Generator.manual_seed", "seed", seed)))

    def seed(self) -> int:
        """Reseeds from the system's entropy, and returns the seed.

        Example:
            >>> generator = tr.Generator(0)
            >>> generator.seed() == generator.initial_seed()
            True
        """
        return self.manual_seed(secrets.randbits(64)).initial_seed()

    def initial_seed(self) -> int:
        """Returns the seed, in [0, 2**64).

        Example:
            >>> tr.Generator(5).initial_seed()
            5
        """
        return int(self.get_state()[0]) % 2**64

    def get_offset(self) -> int:
        """Returns the position at which the next draw starts, in [0, 2**64).

        Example:
            >>> tr.Generator(5, 24).get_offset()
            24
        """
        return int(self.get_state()[1]) % 2**64

    def set_offset(self, offset: int) -> Generator:
        """Moves to the position `offset` of the same stream, and returns this Generator.

        Example:
            >>> tr.Generator(5).set_offset(800)
            torchrand.Generator(seed=5, offset=800)
        """
        offset = as_signed("Generator.set_offset", "offset", offset)
        with _lock:
            state = self.get_state()
            state[1].fill_(offset)
            return self.set_state(state)

    def get_state(self) -> Tensor:
        """Returns a copy of the state, which is a key.

        Example:
            >>> tr.Generator(5, 24).get_state()
            tensor([ 5, 24])
        """
        if private.exporting():
            return self._state.clone()
        if torch.compiler.is_dynamo_compiling():
            return saved_key(_reserve_key, False, self.device, self._number, 0)
        return _as_tensor(self._advance(0))

    def set_state(self, state: Tensor) -> Generator:
        """Continues from `state`, which is a single key, and returns this Generator.

        Example:
            >>> tr.Generator().set_state(tr.key(5, 24))
            torchrand.Generator(seed=5, offset=24)
        """
        state = as_key("Generator.set_state", "state", state)
        if state.dim() != 1:
            shape = tuple(state.shape)
            raise bad_value("Generator.set_state", "state", "have shape (2,)", shape)
        with _lock:
            state = cuda.moved("Generator.set_state", state, self.device)
            if entry.may_be_replayed():
                replay.before_setting(self, functools.partial(self._put, self._step(0)))
            self._put(private.unwrapped(state))
            self._worker, self._set_at = _worker_seed(), detached.moment()
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Returns a copy of the state, as accelerate, Lightning and torch's checkpoints ask for it.

        Example:
            >>> tr.Generator(5, 24).state_dict()
            {'state': tensor([ 5, 24])}
        """
        return {"state": self.get_state().cpu()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Continues from `state_dict`, which the method of that name returned.

        Example:
            >>> generator = tr.Generator()
            >>> generator.load_state_dict(tr.Generator(5, 24).state_dict())
            >>> generator
            torchrand.Generator(seed=5, offset=24)
        """
        function = "Generator.load_state_dict"
        if not isinstance(state_dict, Mapping):
            raise bad_type(function, "state_dict", "a dict", state_dict)
        if list(state_dict) != ["state"]:
            raise bad_value(function, "state_dict", "have the one key 'state'", list(state_dict))
        self.set_state(state_dict["state"])

    def reserve(self, n: int) -> Tensor:
        """Returns the key for the next `n` elements. The offset grows by `n` rounded up to 8.

        Example:
            >>> generator = tr.Generator(5)
            >>> generator.reserve(10), generator.reserve(10)
            (tensor([5, 0]), tensor([ 5, 16]))
        """
        return self._reserve(n, mapped=True)

    def _reserve(self, n: int, mapped: bool) -> Tensor:
        """As `reserve`. Unless `mapped`, all the rows of a vmap share the one key."""
        step = (as_count("Generator.reserve", "n", n) + 7) // 8 * 8
        if private.exporting():
            raise RuntimeError("torchrand: an exported program cannot move a Generator: pass a key")
        is_traced = torch.compiler.is_dynamo_compiling()
        if not is_traced and (private.jit_tracing() or private.fx_tracing()):
            raise RuntimeError("torchrand: tracing would freeze a Generator: pass a key")
        if is_traced or (private.transforming() and private.is_mapping()):
            return saved_key(_reserve_key, mapped, self.device, self._number, step)
        return _as_tensor(self._advance(step))

    def _take(self, positions: int, gpu: int, capturing: bool) -> Key | None:
        """`reserve`, as the entry calls it once a draw has passed its checks."""
        is_there = not capturing if self._is_plain else self._state.get_device() == gpu >= 0
        return self._advance((positions + 7) // 8 * 8) if is_there else None

    def split(self, num: int = 2) -> list[Generator]:
        """Returns a list of `num` independent Generators. This one advances by 8.

        Example:
            >>> len(tr.Generator(0).split(3))
            3
        """
        num = as_count("Generator.split", "num", num)
        check_allocates((num, 2), torch.int64, self.device)
        if num > MOST_OBJECTS:
            raise bad_value("Generator.split", "num", f"be at most {MOST_OBJECTS}", num)
        return [Generator._of(state) for state in split(self.reserve(8), num)]

    def fold_in(self, data: int) -> Generator:
        """Returns an independent Generator for the integer `data`. This one does not advance.

        Example:
            >>> by_rank = [tr.Generator(0).fold_in(rank) for rank in range(2)]
            >>> by_rank[0].initial_seed() == by_rank[1].initial_seed()
            False
        """
        data = as_signed("Generator.fold_in", "data", data)
        return Generator._of(fold_in(self.get_state(), data))

    # Plain integers, so that a stored Generator opens anywhere and shares no memory with another.
    def __getstate__(self) -> dict[str, object]:
        seed, offset = self.get_state().tolist()
        return {"format": 1, "seed": seed, "offset": offset, "device": str(self.device)}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored["format"] != 1:
            raise ValueError(f"this Generator has format {stored['format']}: upgrade torchrand")
        device = torch.device(stored["device"])
        is_absent = device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()
        if is_absent or not has_kernels(device):
            device = torch.device("cpu")  # which draws the same values
        self._adopt(make_key(stored["seed"], stored["offset"], device=device))
        self._worker = None

    def __repr__(self) -> str:
        where = "" if self._state.is_cpu else f", device='{self.device}'"
        return f"torchrand.Generator(seed={self.initial_seed()}, offset={self.get_offset()}{where})"


Generator.__module__ = "torchrand"  # the name that pickles carry, and that is allowed here
key_takers[Generator] = Generator._take
torch.serialization.add_safe_globals([Generator])
