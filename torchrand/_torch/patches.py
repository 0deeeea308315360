"""Every change that torchrand makes to torch. Importing torchrand makes none of them.

Each is made when it is first needed, and `torchrand.info()` lists those that are in force. A change
that failed in silence could give wrong gradients, so each has a proof. One whose proof fails raises
an error that names the feature.
"""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._types import Decorated


class Description(NamedTuple):
    when: str
    reason: str
    proof: str


_FOLLOWING = "at the first Generator, enable, override, patch, per_sample or stock"
_EVERYTHING = "at the first enable(drop_in=False), override, patch, per_sample or stock"
_A_MODE = "at the first override, patch, per_sample or stock"
_ENABLED = "from enable until disable"
_COMPILED_KEY = "when a key is first taken in compiled code"
_USES_NAME = "The function must be found to use the name that is replaced."


class Patch(Description, enum.Enum):
    ATEN_KERNELS = (
        _ENABLED,
        "Our kernels stand over stock's for aten's random operators. That is the conversion.",
        "The dispatcher's registration is public, and raises if it fails.",
    )
    LISTENING_KERNELS = (
        "while a record is open, and under enable from the first torchrand.checkpoint on",
        "Our kernels stand over those of stock's that draw, to list them and see their generators.",
        "The dispatcher's registration is public, and raises if it fails.",
    )
    COMPILER_CACHE_TAG = (
        _ENABLED,
        "Dynamo's graph is the same with and without enable, so the caches' keys get a tag.",
        "The setting is read back.",
    )
    SPAWNED_PROCESSES = (
        _ENABLED,
        "An object among multiprocessing's inherited settings calls enable in a spawned process.",
        "The settings must be found to be a dict.",
    )
    CHECKPOINT_RECOMPUTATION = (
        _FOLLOWING,
        "Autograd Functions and saved-tensor hooks recompute with forward's blocks and draws.",
        "A tiny checkpoint of each kind must be seen to recompute inside our wrapper.",
    )
    SAVED_RNG_STATES = (
        _FOLLOWING,
        "get_rng_state and set_rng_state show a recomputation that is in no checkpoint, to refuse.",
        _USES_NAME,
    )
    DIRICHLET_GRADIENT = (
        _EVERYTHING,
        "Dirichlet.rsample has its own autograd Function, whose gradient can be NaN.",
        _USES_NAME,
    )
    DTENSOR_FACTORIES = (
        f"{_EVERYTHING}, once DTensor is imported",
        "DTensor's rand and randn draw each shard as a plain tensor, so the shards would repeat.",
        _USES_NAME,
    )
    WRAPPED_INITIALISERS = (
        _EVERYTHING,
        "An initialiser names itself to a mode by a global, which transformers replaces.",
        _USES_NAME,
    )
    PYTHON_SAMPLERS = (
        "at the first enable(drop_in=False)",
        "gumbel_softmax and kaiming_uniform_ ask for torchrand's, as they would ask a mode.",
        _USES_NAME,
    )
    WRITTEN_OUT_ATTENTION = (
        "at the first enable, once inductor is imported",
        "Inductor's patterns for attention hold stock's dropout, so we find it in Dynamo's graphs.",
        _USES_NAME,
    )
    TRANSFORMER_FAST_PATHS = (
        _A_MODE,
        "Any function mode would turn off the fast paths of torch's transformer layers.",
        _USES_NAME,
    )
    DYNAMO_MODES = (
        f"{_A_MODE}, once Dynamo is imported",
        "Dynamo hides some calls, such as rand_like, from a mode that eager code would ask.",
        "Dynamo's set of such calls is read back.",
    )
    INDUCTOR_KEY_ORDER = (
        _COMPILED_KEY,
        "Inductor reorders calls as it fuses, so keys and stock's draws would change places.",
        "Each schedule must be found to be in order before its code is emitted.",
    )
    INDUCTOR_REWRITES = (
        "when a draw is first compiled",
        "Our rewrites merge keys and fuse dropouts. Inductor's settings for that are the user's.",
        _USES_NAME,
    )
    PARTITIONER_SIZES = (
        f"{_COMPILED_KEY}, before torch 2.13",
        "Under a memory budget, the partitioner fails on the size of an operator with no result.",
        "Without it, compiling raises.",
    )
    RECOMPUTE_TAG = (
        _COMPILED_KEY,
        "A tag on a traced node says that backward saves a key, and does not take it again.",
        "The partitioner is asked what it makes of a node with that tag.",
    )
    LEAST_BUDGET = (
        "when a draw is first compiled with a memory budget of 0",
        "That budget ignores the tag that saves a key, so a tag raises it just above 0.",
        "The partitioner must be found to use the tag's name.",
    )
    BACKWARD_TAG = (
        "when a key is first taken in a compiled backward",
        "A tag on a traced node keeps it in backward, from which it would be moved to forward.",
        "The partitioner is asked what it makes of a node with that tag.",
    )


_in_force: set[Patch] = set()


def is_in_force(patch: Patch) -> bool:
    return patch in _in_force


def in_force() -> list[str]:
    return [patch.name.lower() for patch in Patch if patch in _in_force]


def applies(patch: Patch) -> Callable[[Decorated], Decorated]:
    """Decorates the function that proves and makes a lasting change. It then runs only once."""

    def decorate(function: Decorated) -> Decorated:
        @functools.cache
        @functools.wraps(function)
        def once(*args: object) -> None:
            function(*args)
            _in_force.add(patch)

        return once  # type: ignore[return-value]

    return decorate


@contextlib.contextmanager
def holding(*patches: Patch) -> Iterator[None]:
    """Lists changes that last as long as the block."""
    _in_force.update(patches)
    try:
        yield
    finally:
        _in_force.difference_update(patches)
