"""The tensors that models pass, beyond a dense one with number parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torchrand as tr
from workloads.rows import Row, both_ways, stock_round


def layouts(
    n: int, device: str = "cpu", dtype: torch.dtype = torch.float32
) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
    """A name, a tensor of about n elements, and the source to draw from. n is at least 4096."""
    new = partial(torch.randn, device=device, dtype=dtype)
    side, key, on_device = math.isqrt(n), tr.key(0), tr.key(0, device=device)
    square, flat = new(side, side), new(n)
    for channels in (4, 64):
        images = flat.view(-1, 8, 8, channels)
        yield f"channels_last, {channels} channels", images.permute(0, 3, 1, 2), {}
    yield "transposed", square.T, {}
    yield "heads transposed", flat.view(-1, 8, 8, 64).transpose(1, 2), {}
    yield "sliced rows", new(side, side + 3)[:, 1:-2], {}
    yield "unaligned start", new(n + 1)[1:], {}
    yield "every other element", new(2 * n)[::2], {}
    yield "odd offset", square, {"key": tr.key(0, 3)}
    yield "window", square, {"key": key, "window": tr.Window((2 * side, 2 * side + 1), (5, 7))}
    shard = tr.Window((side, 8 * side), (0, side))
    yield "aligned window", square, {"key": key, "window": shard}
    for length in (1, 4, 16):
        keys = tr.split(on_device, n // length)
        yield f"a key for each {length}", flat.view(-1, length), {"key": keys}
    yield "a key for each of 64 rows", flat.view(64, -1), {"key": tr.split(on_device, 64)}


def draws(x: Tensor, **source: Any) -> Iterator[Row]:
    """Stock has no keys or windows, so it does the plain draw on the same tensor."""
    yield Row("uniform_", partial(tr.uniform_, x, **source), x.uniform_)
    yield Row("normal_", partial(tr.normal_, x, **source), x.normal_)
    coins = partial(tr.bernoulli_, x, 0.3, **source)
    yield Row("bernoulli_", coins, partial(x.bernoulli_, 0.3))
    ours, stock = partial(tr.dropout, p=0.1, **source), partial(F.dropout, p=0.1)
    yield Row("dropout, both ways", both_ways(ours, x), both_ways(stock, x))


def each_layout(n: int, device: str, dtype: torch.dtype) -> Iterator[Row]:
    for name, x, source in layouts(n, device, dtype):
        for row in draws(x, **source):
            yield Row(f"{name}: {row.name}", row.ours, row.stock)


def tensor_parameters(n: int, device: str, dtype: torch.dtype) -> Iterator[Row]:
    shape = (n // 1024, 1024)
    for name, size in {"full": shape, "by row": (shape[0], 1), "by column": (1024,)}.items():
        mean, p = (torch.rand(size, device=device, dtype=dtype) for _ in range(2))
        wide_mean, wide_p = mean.expand(shape), p.expand(shape)
        normal = partial(tr.normal, mean, p, shape)
        yield Row(f"normal, {name}", normal, partial(torch.normal, wide_mean, wide_p))
        coins = partial(tr.bernoulli, p, size=shape)
        yield Row(f"bernoulli, {name}", coins, partial(torch.bernoulli, wide_p))


def shared_masks(n: int, device: str, dtype: torch.dtype) -> Iterator[Row]:
    images = torch.randn(n // 4096, 16, 16, 16, device=device, dtype=dtype)
    last = images.contiguous(memory_format=torch.channels_last)
    for name, x in (("dropout2d", images), ("dropout2d, channels_last", last)):
        yield Row(name, partial(tr.dropout2d, x, 0.1), partial(F.dropout2d, x, 0.1))

    tokens = images.view(-1, 16, 256)

    def stock(*mask_shape: int) -> Tensor:
        return tokens * tokens.new_empty(mask_shape).bernoulli_(0.9).div_(0.9)

    paths = partial(tr.drop_path, tokens, 0.1)
    yield Row("drop_path", paths, partial(stock, len(tokens), 1, 1))
    shape = (len(tokens), 1, 256)
    shared = partial(tr.dropout, tokens, 0.1, mask_shape=shape)
    yield Row("dropout, one mask along the sequence", shared, partial(stock, *shape))


def integers(n: int, device: str) -> Iterator[Row]:
    ranges = (torch.int64, 1000), (torch.int64, 2**40), (torch.int32, 1000), (torch.uint8, 256)
    for dtype, high in ranges:
        ours = partial(tr.randint, high, (n,), dtype=dtype, device=device)
        stock = partial(torch.randint, high, (n,), dtype=dtype, device=device)
        yield Row(f"randint({high}), {dtype}", ours, stock)


def float8(n: int, device: str, dtype: torch.dtype) -> Iterator[Row]:
    """Stock has no such rounding, so the peer is the usual recipe, which ignores subnormals."""
    x = torch.randn(n, device=device, dtype=dtype)

    def stock(narrow: torch.dtype, cut: int) -> Tensor:
        return stock_round(x.float(), narrow, cut)

    for narrow, cut in ((torch.float8_e4m3fn, 20), (torch.float8_e5m2, 21)):
        ours = partial(tr.stochastic_round, x, narrow)
        yield Row(f"stochastic_round to {narrow}", ours, partial(stock, narrow, cut))
