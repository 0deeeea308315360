"""A sample has the same values in a padded, stacked or flattened batch."""

import copy
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import KEY, assert_same, saved_bytes
from table import DRAWS, each
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrand as tr

IDS, LENGTHS = [7, -3, 2**40], [4, 1, 6]
PADDED = tr.uniform(0.5, 2, (6, 6, 40), key=KEY)


def flattened(padded, lengths=LENGTHS, padding=0):
    rows = [row[:length] for row, length in zip(padded, lengths, strict=True)]
    return torch.cat([*rows, padded[0, :padding]])


def stacked(adjacent):
    return adjacent.unflatten(0, (len(IDS), -1)).transpose(0, 1).flatten(0, 1)


def drawn(call, *args, ids=IDS, **options):
    """The second draw of a block."""
    with tr.per_sample(KEY, ids, **options):
        return [call(*args), call(*args)][1]


@each(DRAWS)
@pytest.mark.parametrize("rest", [(), (21,), (3, 5)], ids=str)
def test_every_elementwise_draw(draw, rest):
    for dtype in draw.dtypes:
        expected = flattened(drawn(draw, (3, 6, *rest), dtype))
        assert_same(drawn(draw, (1, 11, *rest), dtype, lengths=LENGTHS)[0], expected)
        assert_same(drawn(draw, (14, *rest), dtype, lengths=LENGTHS)[:11], expected)
        adjacent = drawn(draw, (6, *rest), dtype, layout="adjacent")
        assert_same(drawn(draw, (6, *rest), dtype, layout="stacked"), stacked(adjacent))


# Each is a function of (rows, tokens, width), or of (tokens, width).
CALLS = {
    "dropout": F.dropout,
    "in place": lambda x: F.dropout(x.clone(), inplace=True),
    "strided": lambda x: F.dropout(x.repeat_interleave(2, -1)[..., ::2]),
    "heads": lambda x: F.dropout(x.unflatten(-1, (2, -1))).flatten(-2),
    "whole tokens": lambda x: tr.dropout(x, mask_shape=(*x.shape[:-1], 1)),
    "whole features": lambda x: tr.dropout(x, mask_shape=(*x.shape[:-2], 1, 40)),
    "whole samples": lambda x: sum(
        i * tr.dropout(x, mask_shape=(*x.shape[:-2], 1, 1)) for i in (1, 2, 4)
    ),
    "a broadcast residual": lambda x: tr.dropout_add(x, x.new_ones(40)),
    "a parameter for each token": lambda x: tr.normal(x[..., :1], 1.0, x.shape),
    "uniform_": lambda x: x * torch.empty_like(x).uniform_(),
    "complex": lambda x: x * torch.randn(x.shape, dtype=torch.cfloat, device=x.device).imag,
    "categorical": lambda x: x * tr.categorical(x.detach())[..., None],
    "gumbel_softmax": lambda x: x * F.gumbel_softmax(x.detach(), hard=True).round(),
    "checkpointed": partial(checkpoint, lambda x: F.dropout(x) * x, use_reentrant=False),
    "reentrant": partial(checkpoint, lambda x: F.dropout(x) * x, use_reentrant=True),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_are_those_of_the_padded_batch(name, device):
    def both(x, on=device, **options):
        x = x.to(on).clone().requires_grad_()
        y = drawn(CALLS[name], x, **options)
        y.square().sum().backward()
        return torch.stack([y.detach(), x.grad], -1).cpu()

    expected = flattened(both(PADDED[:3], "cpu"))
    same = partial(assert_close, rtol=1e-5, atol=0)  # the gradient of a broadcast is a sum
    same(both(flattened(PADDED[:3])[None], lengths=LENGTHS)[0], expected)
    same(both(flattened(PADDED[:3], padding=2), lengths=torch.tensor(LENGTHS))[:11], expected)
    for ids, lengths, rows in ([IDS[2]], [6], slice(5, 11)), ([5, *IDS[:2]], [0, 4, 1], slice(5)):
        for x in flattened(PADDED[:3])[rows], flattened(PADDED[:3])[None, rows]:
            same(both(x, ids=ids, lengths=lengths).view(-1, 40, 2), expected[rows])

    adjacent, lengths = both(PADDED, "cpu", layout="adjacent"), [2, 6, 3, 1, 5, 4]
    same(both(stacked(PADDED), layout="stacked"), stacked(adjacent))
    for layout, order in ("adjacent", torch.clone), ("stacked", stacked):
        x = flattened(order(PADDED), lengths)[None]
        same(both(x, layout=layout, lengths=lengths)[0], flattened(order(adjacent), lengths))


def test_a_sequence_first_batch():
    expected = drawn(F.dropout, PADDED[:3].transpose(0, 1), dim=1).transpose(0, 1)
    x = flattened(PADDED[:3])[:, None]
    assert_same(drawn(F.dropout, x, dim=1, lengths=LENGTHS)[:, 0], flattened(expected))
    adjacent = drawn(F.dropout, PADDED, dim=1, layout="adjacent").transpose(0, 1)
    x = stacked(PADDED.transpose(0, 1)).transpose(0, 1)
    assert_same(drawn(F.dropout, x, dim=1, layout="stacked").transpose(0, 1), stacked(adjacent))


def test_a_flattened_batch_keeps_the_rows_of_its_samples_and_stores_no_mask():
    assert_same(drawn(torch.rand, 3, 9, lengths=LENGTHS), drawn(torch.rand, 3, 9))
    x = torch.ones(1, 11, 4000, requires_grad=True)
    with tr.per_sample(KEY, IDS, lengths=LENGTHS), tr.record() as draws:
        assert saved_bytes(lambda: F.dropout(x)) <= 11 * 16
        F.dropout(x)
    assert draws.overlaps() == []


def test_no_two_tokens_share_a_mask():
    def masks(ids):
        return drawn(F.dropout, torch.ones(1, 12, 64), ids=ids, lengths=[4, 5])[0]

    assert len(torch.cat([masks([0, 1]), masks([2, 3])]).unique(dim=0)) == 24


# Attention. Each is a function of (rows, tokens, 40), and a mask of (rows, 1, tokens, tokens).

torch.manual_seed(0)
LAYER = nn.MultiheadAttention(40, 4, 0.3, batch_first=True).double()


def of_heads(attend):
    def call(x, seen):
        q = x.unflatten(-1, (4, 10)).transpose(1, 2)
        return attend(q, seen).transpose(1, 2).flatten(2)

    return call


def layer(x, seen, **options):
    hidden = ~seen.expand(-1, 4, -1, -1).flatten(0, 1)
    return copy.deepcopy(LAYER).to(x.device)(x, x, x, attn_mask=hidden, **options)[0]


def by_hand(q, seen):
    return F.dropout((q @ q.mT).masked_fill(~seen, -1e9).softmax(-1), 0.3) @ q


sdpa = F.scaled_dot_product_attention
ATTENTIONS = {
    "sdpa": of_heads(lambda q, seen: sdpa(q, q, q, seen, 0.3)),
    "grouped": of_heads(lambda q, seen: sdpa(q, q[:, :2], q[:, 2:], seen, 0.3, enable_gqa=True)),
    "no heads": lambda x, seen: sdpa(x, x, x, seen[:, 0], 0.3),
    "by hand": of_heads(by_hand),
    "torch's layer": partial(layer, need_weights=False),
    "torch's layer with weights": partial(layer, need_weights=True),
}


def attended(call, padded, lengths, is_flat, **options):
    """The result and the gradient at each token."""
    if is_flat:
        x = flattened(padded, lengths, padding=2)[None]
        rows = torch.arange(len(lengths) + 1).repeat_interleave(torch.tensor([*lengths, 2]))[None]
        options["lengths"] = lengths
    else:
        x, rows = padded, torch.arange(padded.shape[1]) < torch.tensor(lengths)[:, None]
    seen = (rows[:, :, None] == rows[:, None])[:, None].to(x.device)
    x = x.clone().requires_grad_()
    y = drawn(call, x, seen, **options)
    found = torch.stack([y.detach(), *torch.autograd.grad(y.sin().sum(), x)], -1)
    return found[0, :-2] if is_flat else flattened(found, lengths)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name, device):
    x, attend = PADDED.double(), partial(attended, ATTENTIONS[name])
    expected = attend(x[:3], LENGTHS, False)
    assert_close(attend(x[:3].to(device), LENGTHS, True).cpu(), expected)
    assert_close(attend(x[2:3], [6], True, ids=IDS[2:]), expected[5:])
    adjacent = attend(x, [6] * 6, False, layout="adjacent").unflatten(0, (6, 6))
    for is_flat in False, True:
        found = attend(stacked(x).to(device), [6] * 6, is_flat, layout="stacked")
        assert_close(found.cpu(), stacked(adjacent).flatten(0, 1))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_serves_other_lengths_with_one_graph(backend, device):
    def layers(x, seen):
        x = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)
        x = ATTENTIONS["sdpa"](x, seen) + ATTENTIONS["by hand"](x, seen)
        return x + torch.randn_like(x[0])

    torch.compiler.reset()
    compiled, x = torch.compile(layers, backend=backend, fullgraph=True), PADDED.double().to(device)
    for i, lengths in enumerate([LENGTHS, [2, 2, 3], [6, 5, 4], [1, 6, 1]]):
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            found = attended(compiled, x[:3], lengths, True)
        assert_close(found, attended(layers, x[:3], lengths, True))


def test_a_block_that_is_made_in_compiled_code(device):
    def function(x):
        with tr.per_sample(KEY, IDS, layout="stacked", lengths=LENGTHS):
            return F.dropout(x), F.dropout(flattened(x[:3]))

    torch.compiler.reset()
    x = PADDED.to(device)
    assert_close(torch.compile(function, fullgraph=True)(x), function(x), rtol=0, atol=0)


# What does not fit.


@pytest.mark.parametrize(
    ("call", "options", "words"),
    [
        (lambda: F.dropout(torch.ones(1, 9, 16)), {}, r"dropout .*\(1, 9, 16\).* lengths if"),
        (lambda: F.dropout(torch.ones(8, 5)), {}, 'layout="adjacent" if.* layout="stacked" if'),
        (lambda: F.dropout(torch.ones(512, 16)), {}, "shared=True"),
        (lambda: torch.rand(1), {}, r"rand .*\(1,\).* shared=True"),
        (lambda: torch.rand(5), {"dim": 1}, "no dimension 1.* shared=True"),
        (lambda: torch.rand(6), {"layout": "stacked"}, "shared=True"),
        (lambda: tr.dropout(torch.ones(4, 9), mask_shape=(9,)), {}, "mask of size 1.* shared=True"),
        (lambda: torch.multinomial(torch.ones(9), 1), {}, "multinomial .* shared=True"),
        (lambda: torch.multinomial(torch.ones(9), 3, True), {}, "multinomial .* shared=True"),
        (lambda: torch.randn(3, dtype=torch.cfloat), {}, r"\(3,\)"),
        (lambda: nn.TransformerEncoderLayer(16, 2)(torch.ones(8, 4, 16)), {}, "dim=1 if"),
        (lambda: LAYER(*[PADDED[:2].double()] * 3), {}, r"\(8, 6, 6\)"),
        (lambda: torch.rand(1, 9, 5), {"lengths": [1, 2, 3, 4]}, "add up to 10"),
        (
            lambda: sdpa(PADDED[:1], PADDED[:1, :5], PADDED[:1, :5], None, 0.1),
            {"lengths": [1] * 4},
            "lengths",
        ),
        (lambda: torch.rand(4, 5), {"lengths": [2, 0, 1, 1]}, "empty samples"),
        (
            lambda: torch.rand(1, 2**13 + 9, 1, 1, 1),
            {"lengths": [2**13 + 1, 1, 1, 1]},
            "above 8192",
        ),
    ],
)
def test_a_misfit_names_its_place_and_the_option(call, options, words):
    with pytest.raises(ValueError, match=words) as error, tr.per_sample(KEY, range(4), **options):
        call()
    assert "test_layouts.py:" in str(error.value)


def test_the_limit_is_on_a_sample_and_not_on_the_flattened_batch():
    found = drawn(torch.rand, 1, 2**14, 1, 1, 1, ids=[1, 2], lengths=[2**13] * 2)
    assert_same(found.view(2, -1, 1, 1, 1), drawn(torch.rand, 2, 2**13, 1, 1, 1, ids=[1, 2]))


@pytest.mark.filterwarnings("ignore:.*no draw in this block had a batch axis")
@pytest.mark.parametrize("shape", [(1,), (512, 16), (7,), (1, 9, 16)], ids=str)
@pytest.mark.parametrize("dim", [0, 3])
def test_a_shared_draw_is_the_same_for_any_batch(shape, dim):
    for call in torch.rand, partial(torch.randn, dtype=torch.cfloat):
        first, other = (drawn(call, shape, ids=ids, shared=True, dim=dim) for ids in (IDS, [0, 1]))
        assert torch.equal(first, other)


def test_with_no_option_two_batchings_that_both_run_agree():
    def attempt(shape_of, ids):
        try:
            return drawn(torch.rand, shape_of(len(ids)), ids=ids)[0]
        except ValueError:
            return None

    sizes = [lambda n: 1, lambda n: 2, lambda n: 4, lambda n: n, lambda n: 2 * n]
    for first, second in itertools.product(sizes, sizes[:3]):
        found = [attempt(lambda n: (first(n), second(n)), [9] * n) for n in (1, 2, 3, 4)]  # noqa: B023
        ran = [x for x in found if x is not None]
        assert len(ran) in (0, 1, 4) and all(torch.equal(x, ran[0]) for x in ran)


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "packed"},
        {"layout": 1},
        {"shared": "yes"},
        {"lengths": [1, 2]},
        {"lengths": LENGTHS * 2},
        {"lengths": [LENGTHS]},
        {"lengths": [1, -1, 2]},
        {"lengths": [1.5, 1, 2]},
        {"lengths": [2**40] * 3},
        {"lengths": 3},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=f"per_sample: {next(iter(options))}"):
        tr.per_sample(KEY, IDS, **options)
