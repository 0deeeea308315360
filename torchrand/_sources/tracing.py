"""The operators through which compiled code and torch.func get their keys.

docs/development/architecture.md says what goes wrong with the simpler ways.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments.devices import Device
from .._kernels.native import entry
from .._operators.library import define_opaque, define_side_effect, library
from .._record.listening import unlisted
from .._torch import compiler, frames, graphs, private, schedule
from .._types import Function, VmapInfo
from . import replay


def anchor(device: Device = "cpu") -> Tensor:
    """A fresh tensor, which keeps the compiler from merging two calls that look alike."""
    return torch.empty(0, device=device)


# A key from a torch generator is two integers of this range, under this mask, as it is in
# csrc/ops/cpu.cpp. Offsets that are multiples of 8 keep a draw aligned to Philox's blocks.
# torchrand.enable knows our own calls by this range, and leaves them to torch.
KEY_RANGE, _KEY_MASK = (-(2**63), 2**63 - 1), -8

# A tensor, since torch takes longer to wrap a number than to compute with it.
_MASK = torch.tensor(_KEY_MASK, device="cpu")


def refuse_control_flow() -> None:
    """Backward traces the function of a torch.cond again, and would take a second key for it."""
    if name := frames.control_flow_in_backward():
        raise RuntimeError(
            f"torchrand: the backward of torch's {name} would make a draw inside it afresh, so the "
            f"gradients would be wrong. Pass the {name} a key, such as torchrand.draw_key(), and "
            "draw from that; or draw outside it"
        )


def random_key(generator: torch.Generator | None, device: Device) -> Tensor:
    if private.fx_tracing():
        refuse_control_flow()
    with private.no_function_modes(), unlisted():  # or it would be taken for a draw of the user's
        key = torch.randint(*KEY_RANGE, (2,), generator=generator, device=device)
        return key & _KEY_MASK if entry.is_watched() else key.bitwise_and_(_MASK)


def recall_default_key(fresh: tuple[int, int], positions: int | None) -> tuple[int, int]:
    """The key to use for one that the CPU's generator has just given, which is its own ticket."""
    return replay.recall(None, positions, lambda: fresh, lambda: fresh)


# The operators that move a generator. A compiled graph calls them in their order.
in_order: list[Function] = []


def define_in_order(
    schema: str,
    kernel: Callable[..., Tensor],
    allocate: Callable[..., Tensor],
    *tags: torch.Tag,
) -> private.OpOverload:
    """Defines one of `in_order`. Backward saves its result, and never calls it again."""

    def fake(*args: object) -> Tensor:
        refuse_control_flow()
        compiler.prove_trace_time()
        schedule.keep_order_in_inductor(*in_order)
        graphs.rewrite_before_lowering()
        return allocate(*args)

    operator = define_opaque(schema, kernel, fake, *tags, keep=True)
    compiler.tag_traced_calls(library, operator)
    in_order.append(operator)
    return operator


key_operators: list[Function] = []


def _empty_keys(anchor: Tensor, device: Device = "cpu", *_: object) -> Tensor:
    return anchor.new_empty((*anchor.shape[:-1], 2), dtype=torch.int64, device=device)


def keys_for_rows(anchor: Tensor, take: Callable[[], tuple[int, int] | Tensor]) -> Tensor:
    """A key for each row of the anchor, taken in turn."""
    keys: list[Any] = [take() for _ in range(math.prod(anchor.shape[:-1]))]
    on_gpu = keys and isinstance(keys[0], Tensor)
    flat = torch.stack(keys) if on_gpu else torch.tensor(keys, dtype=torch.int64, device="cpu")
    return flat.view(*anchor.shape[:-1], 2)


def define_key_operator(
    name: str, more: str, kernel: Callable[..., Tensor], *tags: torch.Tag
) -> private.OpOverload:
    """An operator that takes a key for each row of its anchor. Any device comes after that."""
    schema = f"{name}(Tensor anchor{more}) -> Tensor"
    operator = define_in_order(
        schema, kernel, _empty_keys, torch.Tag.nondeterministic_seeded, *tags
    )

    def for_rows(
        info: VmapInfo, dims: tuple[int, ...], probe: Tensor, *rest: object
    ) -> tuple[Tensor, int]:
        return operator(probe.movedim(dims[0], 0), *rest), 0

    torch.library.register_vmap(operator, for_rows, lib=library)
    key_operators.append(operator)
    return operator


def _draw_gpu_keys(anchor: Tensor, device: torch.device) -> Tensor:
    """Each key has a launch of its own, since on a GPU one longer draw would give other keys."""
    replay.touch()
    with private.no_function_modes(), unlisted():
        keys = _empty_keys(anchor, device)
        for key in keys.view(-1, 2):
            key.random_(*KEY_RANGE)
        return keys.bitwise_and_(_MASK)


def _draw_cpu_keys(anchor: Tensor) -> Tensor:
    with private.no_function_modes(), unlisted():
        return keys_for_rows(anchor, lambda: recall_default_key(entry.default_cpu_key(), None))


draw_gpu_key = define_key_operator("_draw_gpu_key", ", Device device", _draw_gpu_keys)
draw_default_key = define_key_operator("_draw_key", "", _draw_cpu_keys)
pin = define_side_effect("_pin(Tensor key)", lambda _: None)
torch.library.register_vmap(pin, lambda _, __, key: (pin(key), None), lib=library)


def saved_key(operator: Function, mapped: bool, *args: object, on: Device = "cpu") -> Tensor:
    """Takes a key in traced code, in eager's order. Unless `mapped`, a vmap's rows share it."""
    key = operator(_probe() if mapped and private.transforming() else anchor(on), *args)
    pin(key)
    return key


# A copy of a key, which backward keeps. A recomputation would read the key as it is by then.
_snapshot = define_opaque("_snapshot(Tensor state) -> Tensor", torch.clone, torch.empty_like)
compiler.tag_traced_calls(library, _snapshot)
torch.library.register_vmap(_snapshot, lambda _, dims, key: (_snapshot(key), dims[0]), lib=library)


@private.at_trace_time
def _rewrite_before_lowering() -> None:
    graphs.rewrite_before_lowering()


def held(key: Tensor) -> Tensor:
    """A user's key, in a form that no later change in place can take into a compiled backward."""
    if not torch.compiler.is_dynamo_compiling() or private.exporting():
        return key
    _rewrite_before_lowering()
    return _snapshot(key)


def _probe() -> Tensor:
    """An empty draw, which vmap refuses under randomness="error" and batches for "different"."""
    return torch.ops.aten.randint.low(*KEY_RANGE, (0,), device="cpu")


def _advance(state: Tensor, step: int, _: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return state.clone(), state + state.new_tensor([0, step])


# Only graphs that earlier releases stored call these two.
define_opaque(
    "_advance(Tensor state, SymInt step, Tensor? probe=None) -> (Tensor, Tensor)",
    _advance,
    _advance,
)
define_side_effect("_guard(Tensor state, Tensor anchor)", lambda *_: None)
