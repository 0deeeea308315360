"""An exponential moving average of a model's parameters."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._arguments.dtypes import FLOATING
from .._arguments.errors import bad_type, bad_value
from .._arguments.numbers import as_count, as_number
from .._sources.keys import as_signed
from .._torch import fsdp
from .._updates import lists
from .._updates.blend import Settings, blend, step_seed
from .._updates.operator import uncompiled

_FUNCTION = "optim.EMA"
_PURPOSE = 0x6A09E667F3BCC908  # the first bits of the fraction of the root of 2


def _as_decay(decay: object) -> float:
    if not 0 <= (number := as_number(_FUNCTION, "decay", decay)) <= 1:
        raise bad_value(_FUNCTION, "decay", "be in [0, 1]", number)
    return number


class EMA:
    """An exponential moving average of parameters, which still moves in bfloat16.

    Each average has its parameter's dtype, device and sharding, and starts as a copy of it. In half
    precision it is rounded stochastically. The coins come from `seed`, the number of the update,
    the parameter's place and the element's index, and are no optimiser's. So replicas stay equal,
    shards equal one device, and a resumed run equals the unbroken one.

    Args:
        params: The floating tensors to follow, such as `model.parameters()`. Make it after the
            model is on its device, and sharded.
        decay: The share of an average that an update keeps.
        seed: An integer, which is the same on every rank.

    Attributes:
        averages: A list with the average of each parameter.

    Example:
        >>> weight = torch.ones(10_000, dtype=torch.bfloat16)
        >>> ema = tr.optim.EMA([weight], 0.999)
        >>> _ = weight.add_(1), ema.update()
        >>> with ema.applied():
        ...     print(round(weight.double().mean().item(), 3))
        1.001
    """

    def __init__(self, params: Iterable[Tensor], decay: float, *, seed: int = 0) -> None:
        self.params = lists.as_tensors(_FUNCTION, "params", params)
        self.decay, self.seed = _as_decay(decay), as_signed(_FUNCTION, "seed", seed)
        if not self.params:  # as an iterator is that an optimiser has used up
            raise bad_value(_FUNCTION, "params", "not be empty", self.params)
        lists.check_lists(_FUNCTION, {"params": self.params}, FLOATING)
        lists.check_own(_FUNCTION, self.params)
        self.averages = [param.detach().clone() for param in self.params]
        self.step, self._is_applied = 0, False

    def _check_match(self) -> None:
        lists.check_lists(_FUNCTION, {"averages": self.averages, "params": self.params}, FLOATING)

    def _refuse_if_applied(self, method: str) -> None:
        if self._is_applied:
            raise RuntimeError(f"torchrand.{_FUNCTION}: {method} cannot be called inside applied()")

    def update(self, decay: float | None = None) -> None:
        """Moves every average towards its parameter. A `decay` holds for this update alone."""
        uncompiled(self._update)(self.decay if decay is None else decay)

    def _update(self, decay: float) -> None:
        self._refuse_if_applied("update")
        if [x.dtype for x in self.params] != [x.dtype for x in self.averages]:
            self._check_match()
        seed, places = step_seed(self.seed, _PURPOSE, self.step + 1), [*range(len(self.params))]
        settings = Settings(places, seed, 1.0, 1 - _as_decay(decay), is_lerp=True)
        blend(_FUNCTION, self.averages, self.averages, self.params, settings)
        self.step += 1

    def _write(self, values: list[Tensor]) -> None:
        fsdp.reshard(self.params)  # or a forward would go on with the copies that it has gathered
        torch.clear_autocast_cache()  # which has copies too
        with torch.no_grad():
            for param, value in zip(self.params, values, strict=True):
                param.copy_(value)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Makes a context in which the parameters hold the averages. It keeps a copy of them."""
        self._refuse_if_applied("applied")
        self._check_match()
        own = [param.detach().clone() for param in self.params]
        try:
            self._is_applied = True
            self._write(self.averages)
            yield
        finally:
            self._write(own)
            self._is_applied = False

    def state_dict(self) -> dict[str, Any]:
        """Returns the averages themselves, the decay, the seed and the number of updates."""
        numbers = {"decay": self.decay, "seed": self.seed, "step": self.step}
        return {"averages": [*self.averages], **numbers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies a `state_dict` in. Its averages may be on another device."""
        self._refuse_if_applied("load_state_dict")
        if not isinstance(state, Mapping):
            raise bad_type(_FUNCTION, "state", "a dict", state)
        if state.keys() != (keys := self.state_dict().keys()):
            raise bad_value(_FUNCTION, "state", f"have the keys {[*keys]}", [*state])
        decay, seed = _as_decay(state["decay"]), as_signed(_FUNCTION, "seed", state["seed"])
        step = as_count(_FUNCTION, "step", state["step"])
        stored = lists.as_tensors(_FUNCTION, "the state's averages", state["averages"])
        found, own = (
            [(x.shape, x.dtype, type(x)) for x in each] for each in (stored, self.averages)
        )
        for i, (theirs, ours) in enumerate(itertools.zip_longest(found, own)):
            if theirs != ours:
                raise bad_value(_FUNCTION, f"the state's averages[{i}]", f"be {ours}", theirs)
        with torch.no_grad():
            for average, value in zip(self.averages, stored, strict=True):
                average.copy_(value)
        self.decay, self.seed, self.step = decay, seed, step
