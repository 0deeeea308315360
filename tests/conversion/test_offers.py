"""A usual dropout or attention skips Python's checks. It must give what the checked call does.

A record makes the entry decline every call, so a run inside one is the reference.
"""

import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import KEY, assert_same, enabled, everything
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchrand as tr
from torchrand._convert import table
from torchrand._sources import sample_keys

MASK = tr.rand(3, 1, 5, 5, key=KEY) < 0.7


def attending(function, **options):
    def layer(x):
        shared = x[:, :1] if "enable_gqa" in options else x
        return function(x, shared * 2, shared, dropout_p=0.3, **options)

    return layer


STOCKS = {
    "dropout": partial(F.dropout, p=0.3),
    "in place": lambda x: F.dropout(x * 1, 0.3, inplace=True),
    "aten's": lambda x: torch.dropout(x, 0.3, True),
    "aten's in place": lambda x: torch.alpha_dropout_(x * 1, 0.3, True),
    "alpha": lambda x: F.alpha_dropout(x, 0.3, True),
    "attention": attending(F.scaled_dot_product_attention),
    "masked": attending(F.scaled_dot_product_attention, attn_mask=MASK, scale=0.2),
    "grouped": attending(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
}
OURS = {
    "our dropout": partial(tr.dropout, p=0.3),
    "our dropout at 0": partial(tr.dropout, p=0.0),
    "our channels": partial(tr.dropout2d, p=0.3),
    "our paths": partial(tr.drop_path, p=0.3),
    "our noise": lambda x: tr.gaussian_noise(x, 0.5),
    "our attention": attending(tr.scaled_dot_product_attention),
}
IN_SAMPLES = partial(tr.per_sample, KEY, [4, 9, 2])
BLOCKS = {
    "enable": enabled,
    "everything": everything,
    "override": lambda: tr.override(tr.Generator(3), attention=True),
    "per_sample": IN_SAMPLES,
}


def run(layer, block, device):
    torch.manual_seed(0)
    x = tr.randn(3, 2, 5, 4, key=KEY, device=device, requires_grad=True)
    with block():
        y = layer(layer(x))
    (gradient,) = torch.autograd.grad(y.square().sum(), x)
    return y, gradient, torch.rand(1)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("layer", STOCKS | OURS)
def test_as_the_checked_call(layer, block, device):
    job = partial(run, (STOCKS | OURS)[layer], BLOCKS[block], device)
    with tr.record():
        expected = job()
    for found, wanted in zip(job(), expected, strict=True):
        assert_same(found, wanted)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("layer", STOCKS)
def test_a_usual_call_reaches_no_adapter(layer, block, monkeypatch):
    """Or it would be several times slower, and no value would show that."""
    monkeypatch.setattr(table, "listed_as", None)
    assert run(STOCKS[layer], BLOCKS[block], "cpu")[0].isfinite().all()


@pytest.mark.parametrize("layer", OURS)
def test_our_own_call_in_a_block_needs_no_placement(layer, monkeypatch):
    monkeypatch.setattr(sample_keys.SampleKeys, "place", None)
    assert run(OURS[layer], IN_SAMPLES, "cpu")[0].isfinite().all()


BAD = {
    "a rate": lambda x: tr.dropout(x, 1.5),
    "a dtype": lambda x: tr.dropout(x.long(), 0.5),
    "a mask": lambda x: tr.dropout(x, 0.5, mask_shape=(3, 7, 1, 1)),
    "a batch": lambda x: F.dropout(x[:2], 0.5),
    "a leaf in place": lambda x: tr.dropout(x.detach().requires_grad_(), 0.5, inplace=True),
    "attention's widths": lambda x: tr.scaled_dot_product_attention(x, x[..., :2], x, None, 0.5),
    "a causal mask": lambda x: tr.scaled_dot_product_attention(x, x, x, MASK, 0.5, True),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_refused_call_is_not_counted(fault):
    x = torch.ones(3, 2, 5, 4)
    with IN_SAMPLES():
        expected = F.dropout(x, 0.5)
    with IN_SAMPLES():
        with pytest.raises((ValueError, TypeError, RuntimeError), match="torchrand"):
            BAD[fault](x)
        assert_same(F.dropout(x, 0.5), expected)


def test_another_librarys_mode_still_sees_a_draw_in_a_block():
    seen = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Watching(), IN_SAMPLES():
        tr.dropout(torch.ones(3, 4), 0.5)
    assert torch.ops.torchrand.dropout.default in seen


@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize("watcher", [tr.record, partial(FlopCounterMode, display=False)])
@pytest.mark.parametrize("mask", [None, MASK, MASK.expand(3, 2, 5, 5)])
def test_a_checkpoint_whose_passes_take_different_paths(mask, watcher, watched):
    layer = attending(F.scaled_dot_product_attention, attn_mask=mask)
    x = tr.randn(3, 2, 5, 4, key=KEY).requires_grad_()
    with tr.per_sample(KEY, [4, 1, 7]):
        (expected,) = torch.autograd.grad(layer(x).sum(), x)
    with watcher() if watched == "forward" else nullcontext(), tr.per_sample(KEY, [4, 1, 7]):
        y = checkpoint(layer, x, use_reentrant=False)
    with watcher() if watched == "backward" else nullcontext():
        y.sum().backward()
    assert_same(x.grad, expected)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_trace_of_a_converted_dropout_reads_no_size():
    with tr.override(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Converting a tensor")
        traced = torch.jit.trace(lambda x: F.dropout(x, 0.3), torch.ones(9), check_trace=False)
    assert traced(torch.ones(500)).count_nonzero() in range(300, 400)
