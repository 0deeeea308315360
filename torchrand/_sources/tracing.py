"""The operators through which compiled code and torch.func get their keys.

docs/development/architecture.md says what goes wrong with the simpler ways.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch.utils.checkpoint
from torch import Tensor

from .._arguments.tensors import Device
from .._kernels.native import entry
from .._operators.library import define_opaque, define_side_effect, library
from .._record.listening import unlisted
from .._torch import compiler, graphs, private, schedule
from .._types import Dims, Function, VmapInfo


def anchor(device: Device = "cpu") -> Tensor:
    """A fresh tensor, which keeps the compiler from merging two calls that look alike."""
    return torch.empty(0, device=device)


# A key from a torch generator is two integers of this range, under this mask, as it is in
# csrc/ops/cpu.cpp. Offsets that are multiples of 8 keep a draw aligned to Philox's blocks.
# torchrand.enable knows our own calls by this range, and leaves them to torch.
KEY_RANGE, _KEY_MASK = (-(2**63), 2**63 - 1), -8

# Tensors, since torch takes longer to wrap a number than to compute with it.
_MASK, _ONE_STEP = torch.tensor(_KEY_MASK, device="cpu"), torch.tensor([0, 1], device="cpu")


def random_key(
    generator: torch.Generator | None, device: Device, rows: Sequence[int] = ()
) -> Tensor:
    with private.no_function_modes(), unlisted():  # or it would be taken for a draw of the user's
        key = torch.randint(*KEY_RANGE, (*rows, 2), generator=generator, device=device)
        return key & _KEY_MASK if entry.is_watched() else key.bitwise_and_(_MASK)


# The operators that move torch's generator. A compiled graph calls them in their order.
in_order: list[Function] = []


def define_in_order(
    schema: str,
    kernel: Callable[..., Tensor],
    allocate: Callable[..., Tensor],
    *tags: torch.Tag,
    saved: bool = False,
) -> private.OpOverload:
    """Defines one of `in_order`. With `saved`, backward never recomputes its result."""

    def fake(*args: object) -> Tensor:
        compiler.prove_trace_time()
        schedule.keep_order_in_inductor(*in_order)
        graphs.rewrite_before_lowering()
        return allocate(*args)

    operator = define_opaque(schema, kernel, fake, *tags, keep=True)
    compiler.tag_traced_calls(library, operator, saved=saved)
    in_order.append(operator)
    return operator


key_operators: list[Function] = []


def _empty_keys(anchor: Tensor, device: Device = "cpu") -> Tensor:
    return anchor.new_empty((*anchor.shape[:-1], 2), dtype=torch.int64, device=device)


def _define_key_operator(
    name: str, more: str, kernel: Callable[..., Tensor], saved: bool
) -> private.OpOverload:
    """An operator that takes a key for each row of its anchor, in turn."""
    operator = define_in_order(
        f"{name}(Tensor anchor{more}) -> Tensor",
        kernel,
        _empty_keys,
        torch.Tag.nondeterministic_seeded,
        saved=saved,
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
    with private.no_function_modes(), unlisted():
        keys = _empty_keys(anchor, device)
        for key in keys.view(-1, 2):
            key.random_(*KEY_RANGE)
        return keys.bitwise_and_(_MASK)


draw_gpu_key = _define_key_operator("_draw_gpu_key", ", Device device", _draw_gpu_keys, saved=True)
draw_default_key = _define_key_operator(
    "_draw_key", "", lambda anchor: random_key(None, "cpu", anchor.shape[:-1]), saved=False
)
pin = define_side_effect("_pin(Tensor key)", lambda _: None)
torch.library.register_vmap(pin, lambda _, __, key: (pin(key), None), lib=library)


def saved_key(operator: Function, mapped: bool, *gpu: torch.device) -> Tensor:
    """Takes a key in traced code, in eager's order. Unless `mapped`, a vmap's rows share it."""
    key = operator(_probe() if mapped and private.transforming() else anchor(*gpu), *gpu)
    pin(key)
    return key


def compiled_key(operator: Function, mapped: bool) -> Tensor:
    """As saved_key, for a key that backward may draw again from the CPU's generator."""

    def anchored() -> Tensor:
        return operator(anchor())

    if private.transforming() or compiler.memory_budget() >= 1 or private.exporting():
        return saved_key(operator, mapped)
    # In a checkpoint, the compiler restores torch's generator if it draws this again.
    if torch.compiler.is_dynamo_compiling():
        key = torch.utils.checkpoint.checkpoint(anchored, use_reentrant=False)
    else:
        key = anchored()
        compiler.mark_as_checkpointed(operator)
    pin(key)
    return key


def _probe() -> Tensor:
    """An empty draw, which vmap refuses under randomness="error" and batches for "different"."""
    return torch.ops.aten.randint.low(*KEY_RANGE, (0,), device="cpu")


def _advance_kernel(state: Tensor, step: int, _: Tensor | None = None) -> tuple[Tensor, Tensor]:
    if state.is_cpu and not private.is_special(state):
        return state.clone(), state.add(_ONE_STEP, alpha=step)
    following = state.clone()
    following[1].add_(step)
    return state.clone(), following


def _advance_rows(
    info: VmapInfo, dims: tuple[int, ...], state: Tensor, step: int, probe: Tensor
) -> tuple[tuple[Tensor, Tensor], Dims]:
    """Rows take their turns in order, as they would in a loop."""
    key, following = _advance(state, step * info.batch_size, probe.select(dims[2], 0))
    offsets = torch.arange(info.batch_size, device=state.device) * step
    return (key + torch.stack([torch.zeros_like(offsets), offsets], -1), following), (0, None)


_advance = define_opaque(
    "_advance(Tensor state, SymInt step, Tensor? probe=None) -> (Tensor, Tensor)",
    _advance_kernel,
    lambda state, *_: (torch.empty_like(state), torch.empty_like(state)),
    torch.Tag.cudagraph_unsafe,  # the next replay would overwrite the state that it returns
)
torch.library.register_vmap(_advance, _advance_rows, lib=library)


def advance(state: Tensor, step: int, mapped: bool) -> tuple[Tensor, Tensor]:
    """A Generator's key and its next state, as a pure function."""
    if private.transforming():
        key, following = _advance(state, step, _probe() if mapped else None)
        return key, private.unwrapped(following)
    if torch.compiler.is_compiling() or private.dispatch_modes():
        return _advance(state, step)
    return _advance_kernel(state, step)
