"""A few draws whose bits are known, with which an installation checks each device."""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

import torchrand as tr

_COUNT = 200_000  # long enough to meet rare words


def _fill(
    function: Callable[..., Tensor], *params: float, dtype: torch.dtype
) -> Callable[[str, Tensor], Tensor]:
    return lambda device, key: function(*params, _COUNT, dtype=dtype, device=device, key=key)


def _dropout(device: str, key: Tensor) -> Tensor:
    return tr.dropout(torch.full((_COUNT,), 1.5, dtype=torch.bfloat16, device=device), 0.3, key=key)


def _categorical(device: str, key: Tensor) -> Tensor:
    logits = (torch.arange(40 * 300) * 37 % 61 + 1) / 16
    return tr.categorical(logits.view(40, 300).to(device), key=key)


# The names and digests are those of tests/fixtures/digests.json.
ANSWERS: dict[str, tuple[str, Callable[[str, Tensor], Tensor]]] = {
    "uniform torch.float32": ("fb5aba50887e3e23", _fill(tr.uniform, -1, 3, dtype=torch.float32)),
    "normal torch.float32": ("e06d6858e5ac933b", _fill(tr.normal, 1, 2, dtype=torch.float32)),
    "normal torch.float64": ("9a52b10ad5e84b98", _fill(tr.normal, 1, 2, dtype=torch.float64)),
    "gamma torch.float16": ("a90463f03ce09598", _fill(tr.gamma, 2.5, 2, dtype=torch.float16)),
    "randint torch.int32": ("2b64131561b2e5b9", _fill(tr.randint, -3, 50, dtype=torch.int32)),
    "bernoulli torch.bool": ("bfd39fd31590e150", _fill(tr.bernoulli, 0.3125, dtype=torch.bool)),
    "dropout torch.bfloat16": ("21db5f9a0bad2de4", _dropout),
    "categorical of one of torch.float32": ("d0d05eb6c50d257e", _categorical),
    "split": ("8909b5dbe3f5c8bd", lambda device, key: tr.split(key.to(device), 100)),
}


def digest(tensor: Tensor) -> str:
    stored = tensor.detach().cpu().contiguous().view(torch.uint8)
    return hashlib.sha256(bytes(stored.flatten().tolist())).hexdigest()[:16]


def wrong_on(device: str) -> list[str]:
    """The names of the draws that give other bits on this device."""
    key = tr.key(0x0123456789ABCDEF, 2**34 - 1003)
    return [name for name, (known, draw) in ANSWERS.items() if digest(draw(device, key)) != known]
