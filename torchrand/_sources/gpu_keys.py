"""The default key of a draw on a GPU, while `enable` is in force.

With `drop_in` it comes from that GPU's own generator. Without, it comes from the CPU's, as it does
when torchrand is not enabled, and a program that expects the GPU's is warned.
"""

import threading

import torch
from torch import Tensor

from .. import _settings
from .._arguments.errors import Unavailable
from .._arguments.warning import warn_once
from .._kernels import cuda
from .._kernels.native import entry
from .._torch import compiler, frames, private
from .tracing import define_key_operator, saved_key

# Stock's offsets are multiples of 4, and a server that discards a sample, as vLLM does, takes back
# exactly that much.
_STEP = 4
# torch seeds an unseeded generator from entropy, which gives so small a seed almost never.
_CHOSEN_SEEDS = range(2**32)
_CURE = "Use torchrand.enable(drop_in=True), under which each GPU's own generator gives its keys"

_lock = threading.Lock()  # which makes reading and advancing an offset one step


class _Thread(threading.local):
    was_checked = False  # DataParallel starts new threads for each forward


_thread = _Thread()
_first_seeds: dict[int, int] = {}


def _next_key(index: int) -> tuple[int, int]:
    """Advances a GPU's generator on the host. Hashing keeps our stream apart from stock's."""
    generator = cuda.default_generator(index)
    with _lock:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + _STEP)
    return entry.fold_in(seed, offset)


def _warn_of_shared_generator(index: int) -> None:
    if not _thread.was_checked:
        _thread.was_checked = True
        if threading.current_thread() is not threading.main_thread() and frames.in_data_parallel():
            message = (
                "torchrand: the replicas of nn.DataParallel all take their keys from the CPU's "
                "generator, so runs will not repeat, and checkpointing will give wrong gradients. "
            )
            warn_once("DataParallel", message + _CURE, False)
    seed = cuda.default_generator(index).initial_seed()
    was_seeded = seed != _first_seeds.setdefault(index, seed) or seed in _CHOSEN_SEEDS
    if was_seeded and seed != torch.default_generator.initial_seed():
        message = (
            f"torchrand: the generator of GPU {index} was seeded apart from the CPU's, as by "
            "torch.cuda.manual_seed. That has no effect, since every key comes from the CPU's. "
        )
        warn_once("a GPU's seed", message + _CURE, False)


def follow_settings() -> None:
    """Tells the entry where the default key of a draw on a GPU now comes from."""
    settings = _settings.current
    entry.use_gpu_keys(settings and (_next_key if settings.drop_in else _warn_of_shared_generator))


def has_own_generator(device: torch.device) -> bool:
    """Whether the default key of a draw on this device comes from the device's generator."""
    return compiler.is_gpu(device) and _settings.is_drop_in()


def check_shared_generator(device: torch.device) -> None:
    """Warns if this draw's key comes from the CPU's generator where that will go wrong."""
    if compiler.is_gpu(device) and _settings.current is not None and not has_own_generator(device):
        _warn_of_shared_generator(cuda.index_of(device))


def _draw_keys(anchor: Tensor, device: torch.device) -> Tensor:
    shape = *anchor.shape[:-1], 2
    if cuda.is_capturing(device):  # the offset cannot be read, and `_keys_on` draws others
        return anchor.new_zeros(shape, dtype=torch.int64)
    keys = [_next_key(cuda.index_of(device)) for _ in range(anchor.shape[:-1].numel())]
    return anchor.new_tensor(keys, dtype=torch.int64).view(shape)


draw_gpu_key = define_key_operator("_draw_gpu_key", ", Device device", _draw_keys, saved=True)


def key_from_gpu(function: str, device: torch.device, mapped: bool) -> Tensor:
    """A key on the CPU, from the GPU's generator.

    A compiled graph saves it for backward, since it would restore only the CPU's generator.
    """
    if compiler.is_compiling() and compiler.memory_budget() == 0 and not private.exporting():
        raise Unavailable(
            f"torchrand.{function}: with a memory budget of 0, backward would take a new key from "
            "the GPU's generator. Use a budget above 0, or a key"
        )
    return saved_key(draw_gpu_key, mapped, device)
