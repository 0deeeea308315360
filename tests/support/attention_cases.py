"""Attention written out in float64, and the operands on which the kernels are compared with it."""

from dataclasses import dataclass, field

import torch

import torchrand as tr

P = 0.3


def reference(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False, **source):
    q, k, v = q.double(), k.double(), v.double()
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        is_bool = attn_mask.dtype is torch.bool
        scores = scores + (attn_mask.double().log() if is_bool else attn_mask.double())
    unseeing = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(unseeing, 0).softmax(-1).masked_fill(unseeing, 0)
    dropped = tr.bernoulli(P, size=weights.shape, dtype=torch.bool, **source)
    return (weights * ~dropped / (1 - P)) @ v


def ours(q, k, v, attn_mask=None, **options):
    return tr.scaled_dot_product_attention(q, k, v, attn_mask, P, **options)


def seen(*shape):
    """A boolean mask, under which some queries see no key, and others none of the first."""
    mask = tr.rand(shape, key=tr.key(5)) < 0.6
    if len(shape) > 1:
        mask[..., 1::5, :], mask[..., 2::5, :-3] = False, False
    return mask


def padding(batch, keys):
    return torch.arange(keys) < torch.linspace(0, keys, batch).view(-1, 1, 1, 1)


def bias(*shape):
    return tr.randn(shape, key=tr.key(6)).masked_fill(~seen(*shape), -torch.inf)


@dataclass
class Case:
    q: tuple
    k: tuple
    v: tuple | None = None
    mask: torch.Tensor | None = None
    options: dict = field(default_factory=dict)
    learns_mask: bool = False
    transposed: bool = False  # as a model's projection lays the heads out

    def operands(self, dtype):
        shapes = self.q, self.k, self.v or self.k
        xs = [tr.randn(shape, key=tr.key(i)).to(dtype) for i, shape in enumerate(shapes)]
        if self.transposed:
            xs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in xs]
        return xs

    def both_ways(self, attention, dtype, device="cpu", precision=None):
        """The result and the gradients, on the CPU, of operands that were rounded to `dtype`."""
        xs = [x.to(device, precision).requires_grad_() for x in self.operands(dtype)]
        mask = self.mask if self.mask is None else self.mask.to(device)
        if self.learns_mask:
            mask = mask.to(dtype).to(precision or dtype).clone().requires_grad_()
        out = attention(*xs, mask, **{"key": tr.key(9, 3), **self.options})
        grad = tr.randn(out.shape, key=tr.key(8)).to(dtype).to(out)
        found = torch.autograd.grad(out, [*xs, mask][: 3 + self.learns_mask], grad)
        return [x.detach().cpu() for x in (out, *found)]

    def check(self, dtype, device="cpu"):
        """Errors are a few roundings of the largest value. One wrong bit of mask gives far more."""
        expected = self.both_ways(reference, dtype, precision=torch.float64)
        roundings = 3 if dtype.itemsize == 2 else 40
        for actual, wanted in zip(self.both_ways(ours, dtype, device), expected, strict=True):
            assert actual.dtype == dtype
            atol = roundings * torch.finfo(dtype).eps * max(float(wanted.abs().max()), 1)
            torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=atol)


CAUSAL, GROUPED = {"is_causal": True}, {"enable_gqa": True}
WINDOW = {"window": tr.Window((5, 7, 300, 301), (1, 2, 3, 4))}
CASES = {
    "whole tiles": Case((1, 2, 256, 64), (1, 2, 128, 64)),
    "ragged": Case((2, 2, 131, 24), (2, 2, 77, 24), (2, 2, 77, 5), options={"scale": 0.3}),
    "one query": Case((2, 1, 1, 8), (2, 1, 40, 8)),
    "one key": Case((2, 1, 9, 8), (2, 1, 1, 8)),
    "wide heads": Case((1, 2, 130, 128), (1, 2, 130, 128), options=CAUSAL),
    "causal": Case((1, 2, 256, 16), (1, 2, 256, 16), options=CAUSAL, transposed=True),
    "causal, more queries": Case((1, 1, 300, 16), (1, 1, 150, 16), options=CAUSAL),
    "causal, more keys": Case((1, 1, 140, 16), (1, 1, 300, 16), options=CAUSAL),
    "causal, whole tiles of unseen keys": Case((1, 1, 64, 16), (1, 1, 192, 16), options=CAUSAL),
    "grouped": Case((2, 6, 70, 16), (2, 2, 70, 16), options=CAUSAL | GROUPED, transposed=True),
    "unequal groups": Case((1, 6, 9, 8), (1, 2, 9, 8), (1, 3, 9, 8), options=GROUPED),
    "padding": Case((3, 2, 70, 16), (3, 2, 140, 16), mask=padding(3, 140)),
    "boolean": Case((2, 2, 70, 16), (2, 2, 140, 16), mask=seen(2, 1, 70, 140)),
    "one row of mask": Case((2, 9, 8), (2, 11, 8), mask=seen(11)),
    "additive": Case((2, 2, 70, 16), (2, 2, 140, 16), mask=bias(2, 70, 140)),
    "learned": Case((2, 4, 140, 8), (2, 2, 9, 8), None, bias(4, 140, 9), GROUPED, True),
    "learned for keys": Case((2, 2, 140, 8), (2, 2, 9, 8), None, bias(2, 1, 1, 9), {}, True),
    "no heads": Case((9, 8), (11, 8), mask=seen(9, 11), options={"key": tr.split(tr.key(1), 9)}),
    "five dimensions": Case((2, 3, 2, 9, 8), (2, 3, 2, 11, 8), mask=seen(2, 1, 1, 9, 11)),
    "broadcast": Case((3, 1, 9, 8), (2, 11, 8), (11, 4)),
    "one head of keys": Case((2, 3, 9, 8), (2, 1, 11, 8)),
    "more values": Case((2, 1, 9, 8), (11, 8), (4, 2, 3, 11, 5)),
    "window": Case((2, 2, 140, 8), (2, 2, 45, 8), options=WINDOW),
    "keys": Case((3, 2, 140, 8), (3, 2, 45, 8), options={"key": tr.key([1, 2, 3]), **WINDOW}),
    "a key for each weight": Case(
        (1, 140, 8), (1, 5, 8), options={"key": tr.split(tr.key(1), 700).view(1, 140, 5, 2)}
    ),
}
