"""A few draws whose bits are known, with which an installation checks each device."""

import functools
import hashlib
import math
from collections.abc import Callable

import torch
from torch import Tensor

import torchrand as tr

from ._arguments.devices import draws_through_cpu
from ._functions.packed_mask import BITS, packed_mask

Draw = Callable[[str, Tensor], Tensor]  # of a device and a key
_COUNT = 200_000  # long enough to meet rare words


def _fill(function: Callable[..., Tensor], *params: float, dtype: torch.dtype) -> Draw:
    return lambda device, key: function(*params, _COUNT, dtype=dtype, device=device, key=key)


def _dropout(device: str, key: Tensor) -> Tensor:
    return tr.dropout(torch.full((_COUNT,), 1.5, dtype=torch.bfloat16, device=device), 0.3, key=key)


def _transposed(device: str, key: Tensor) -> Tensor:
    return tr.uniform_(torch.empty(500, 400, dtype=torch.float32, device=device).T, -1, 3, key=key)


def _of_tensors(device: str, key: Tensor) -> Tensor:
    return tr.normal(torch.ones(_COUNT, dtype=torch.float32, device=device), 2, key=key)


def _packed(device: str, key: Tensor) -> Tensor:
    words = packed_mask(key, 0.3125, [_COUNT], torch.device(device), [_COUNT], [0])
    return (words[:, None] >> torch.arange(BITS, device=device) & 1).bool()


def _ramp(*shape: int) -> Tensor:
    return ((torch.arange(math.prod(shape)) * 37 % 61 + 1) / 16).view(shape).float()


def _categorical(device: str, key: Tensor) -> Tensor:
    return tr.categorical(_ramp(40, 300).to(device), key=key)


def _filter(classes: int) -> Draw:
    def draw(device: str, key: Tensor) -> Tensor:
        logits = tr.gaussian_noise(_ramp(20, classes).to(device), 1.0, key=key)
        return tr.filter_logits(logits, temperature=0.7, top_k=200, top_p=0.8)

    return draw


def _noise(device: str, key: Tensor) -> Tensor:
    """The last is transposed, and so has the other kind of kernel."""
    tensors = [_ramp(9000).to(device, torch.bfloat16), _ramp(40, 300).to(device).T]
    tr.add_noise_(tensors, [0.5, -0.01], key=tr.split(key), rounding="stochastic")
    return torch.cat([x.flatten().float() for x in tensors])


def _adamw(device: str, key: Tensor, stride: int = 1) -> Tensor:
    values = [_ramp(size).repeat_interleave(stride) for size in (9000, 77)]
    weights = [x.to(device, torch.bfloat16)[::stride].requires_grad_() for x in values]
    optimiser = tr.optim.AdamW(weights, seed=7)
    for own in tr.split(key, 3):
        for weight in weights:
            weight.grad = tr.randn_like(weight, key=own)
        optimiser.step()
    moments = [optimiser.state[x][name] for x in weights for name in ("exp_avg", "exp_avg_sq")]
    return torch.cat([*weights, *moments])


def _average(device: str, key: Tensor, stride: int = 1) -> Tensor:
    dtypes = torch.bfloat16, torch.float16, torch.float32, torch.float64
    weights = [_ramp(4500).repeat_interleave(stride).to(device, x)[::stride] for x in dtypes]
    ema = tr.optim.EMA(weights, 0.99, seed=7)
    for own, decay in zip(tr.split(key, 3), (None, 0.3, None), strict=True):
        tr.add_noise_(weights, 1.0, key=own, rounding="nearest")
        ema.update(decay)
    return torch.cat([x.double() for x in ema.averages])


# Each kind of kernel on a GPU has a row. tests/fixtures/digests.json has the same digests.
ANSWERS: dict[str, tuple[str, Draw]] = {
    "float32 uniform": ("fb5aba50887e3e23", _fill(tr.uniform, -1, 3, dtype=torch.float32)),
    "transposed uniform": ("fb5aba50887e3e23", _transposed),
    "float32 normal": ("e06d6858e5ac933b", _fill(tr.normal, 1, 2, dtype=torch.float32)),
    "normal of a tensor": ("e06d6858e5ac933b", _of_tensors),
    "float64 normal": ("9a52b10ad5e84b98", _fill(tr.normal, 1, 2, dtype=torch.float64)),
    "float16 gamma": ("a90463f03ce09598", _fill(tr.gamma, 2.5, 2, dtype=torch.float16)),
    "int32 randint": ("2b64131561b2e5b9", _fill(tr.randint, -3, 50, dtype=torch.int32)),
    "bernoulli": ("bfd39fd31590e150", _fill(tr.bernoulli, 0.3125, dtype=torch.bool)),
    "packed mask": ("bfd39fd31590e150", _packed),
    "bfloat16 dropout": ("21db5f9a0bad2de4", _dropout),
    "categorical": ("d0d05eb6c50d257e", _categorical),
    "filters on short rows": ("e8b2652a39a2b27b", _filter(300)),
    "filters on long rows": ("5891bcf6eb6e3e78", _filter(5000)),
    "noise on a list": ("a2f5c601a7da7b74", _noise),
    "bfloat16 AdamW": ("11a6e722e5a04b2e", _adamw),
    "strided AdamW": ("11a6e722e5a04b2e", functools.partial(_adamw, stride=2)),
    "moving average": ("b5de929481a6593c", _average),
    "strided average": ("b5de929481a6593c", functools.partial(_average, stride=2)),
    "split": ("8909b5dbe3f5c8bd", lambda device, key: tr.split(key.to(device), 100)),
}
_WITH_FLOAT64 = "float64 normal", "moving average", "strided average"
_KEY = 0x0123456789ABCDEF, 2**34 - 1003


def digest(tensor: Tensor) -> str:
    stored = tensor.detach().cpu().contiguous().view(torch.uint8)
    return hashlib.sha256(bytes(stored.flatten().tolist())).hexdigest()[:16]


def _has_bits(known: str, draw: Draw, device: str) -> bool:
    return digest(draw(device, tr.key(*_KEY))) == known


def _attention_is_right(dtype: torch.dtype, length: int, is_causal: bool, device: str) -> bool:
    """Both passes, against attention written out in float64 around a known mask."""
    *operands, grad = tr.randn(4, 2, 2, length, 64, dtype=dtype, key=tr.key(*_KEY))
    seen = torch.ones(length, length, dtype=torch.bool).tril()
    q, k, v = ours = [x.to(device, copy=True).requires_grad_() for x in operands]
    mask = None if is_causal else seen.to(device)
    out = tr.scaled_dot_product_attention(q, k, v, mask, 0.3, is_causal, key=tr.key(1))
    q, k, v = exact = [x.double().requires_grad_() for x in operands]
    scores = (q @ k.mT / 8).masked_fill(~seen, -math.inf)
    expected = tr.dropout(scores.softmax(-1), 0.3, key=tr.key(1)) @ v
    found = out, *torch.autograd.grad(out, ours, grad.to(out))
    wanted = expected, *torch.autograd.grad(expected, exact, grad.double())
    pairs, tolerance = zip(found, wanted, strict=True), 3 * torch.finfo(dtype).eps
    return all((a.cpu() - b).abs().max() <= tolerance * b.abs().max() for a, b in pairs)


CHECKS: dict[str, Callable[[str], bool]] = {
    **{name: functools.partial(_has_bits, *answer) for name, answer in ANSWERS.items()},
    # Lengths that are multiples of the tiles' have kernels of their own.
    "causal float16 attention": functools.partial(_attention_is_right, torch.float16, 200, True),
    "masked bfloat16 attention": functools.partial(_attention_is_right, torch.bfloat16, 256, False),
}


def checks_for(device: str) -> dict[str, Callable[[str], bool]]:
    """A device that draws through the CPU may lack float64, and so skips the checks that use it."""
    skipped = _WITH_FLOAT64 if draws_through_cpu(torch.device(device)) else ()
    return {name: check for name, check in CHECKS.items() if name not in skipped}


def wrong_on(device: str) -> list[str]:
    """The checks that fail on this device, each with any error that it raised."""
    wrong = []
    for name, is_right in checks_for(device).items():
        try:
            wrong += [] if is_right(device) else [name]
        except Exception as error:  # which must not hide what the other kernels do
            wrong.append(f"{name} ({type(error).__name__}: {str(error).strip()[:300]})")
    return wrong
