"""A call that goes straight to the entry gives what its operator does, which a profiler forces."""

import contextlib
import gc
import random
import sys
from functools import partial

import pytest
import torch
from distribution_table import FILLS
from helpers import assert_same
from table import DRAWS, each_dtype
from torch.utils.checkpoint import checkpoint

import torchrand as tr
from torchrand._elementwise import distribution, perturbation

SHAPE = (5, 6, 7)
LAYOUTS = [
    lambda x: x,
    lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    lambda x: x.repeat(1, 1, 2)[..., ::2],
]
ROW_KEYS = tr.split(tr.key(1), 5)
LINE_KEYS = tr.split(ROW_KEYS, 6).transpose(0, 1)


def sources():
    torch.manual_seed(2)
    generator, window = tr.Generator(1, 5), tr.Window((9, 9, 9), [1, 2, 0])
    yield from ({}, {"key": tr.key(1, 3)}, {"key": ROW_KEYS}, {"key": LINE_KEYS, "window": window})
    yield from ({"generator": generator, "window": window}, {"generator": generator}, {})


@pytest.fixture
def agree(monkeypatch):
    """Checks that run() calls no operator, and that its tensors are the operators'."""

    def check(run):
        with torch.profiler.profile():
            expected = run()
        monkeypatch.delattr(distribution.Distribution, "_draw_checked")
        monkeypatch.delattr(perturbation.Perturbation, "_apply_checked")
        for actual, wanted in zip(run(), expected, strict=True):
            assert_same(actual, wanted)
            assert actual.stride() == wanted.stride()

    return check


@each_dtype(DRAWS)
def test_new_tensors(draw, dtype, agree):
    agree(lambda: [draw(SHAPE, dtype, **source) for source in sources()])


@pytest.mark.parametrize("fill", FILLS, ids=lambda fill: fill.name)
def test_targets(fill, agree):
    empty = partial(torch.empty, SHAPE, dtype=fill.dtypes[0])
    agree(lambda: [fill.over(lay(empty()), **source) for lay in LAYOUTS for source in sources()])


def test_tensor_parameters(agree):
    mean, std = tr.randn(5, 1, 7, dtype=torch.float64), tr.rand(7, 6, dtype=torch.float16).T
    pairs = [(mean, std), (1, std.expand(SHAPE)), (mean[0, 0, 0], std.expand(SHAPE))]
    agree(lambda: [tr.normal(*pair, **source) for pair in pairs for source in sources()])


@pytest.mark.parametrize(
    "function",
    [
        tr.dropout,
        tr.dropout1d,
        partial(tr.alpha_dropout, training=True),
        partial(tr.affine_dropout, scale=2.0, shift=1.0),
    ],
)
def test_gradients(function, agree):
    x, grad = tr.randn(2, *SHAPE)

    def run():
        results = []
        for lay in LAYOUTS:
            for source in sources():
                y = function(leaf := lay(x.clone()).requires_grad_(), **source)
                for v in (grad, LAYOUTS[1](grad), grad[:1].expand(SHAPE)):
                    results += [y, *torch.autograd.grad(y, leaf, v, retain_graph=True)]
        return results

    agree(run)


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_recomputes_one_path_through_the_other(watched):
    def step(name, job):
        if name != watched:
            return job()
        with torch.profiler.profile():
            return job()

    x = torch.ones(999, requires_grad=True)
    y = step("forward", lambda: checkpoint(tr.dropout, x, use_reentrant=False))
    step("backward", y.sum().backward)
    assert_same(x.grad, y)


def test_default_keys_are_not_overwritten_before_backward():
    leaves = [torch.ones(999, requires_grad=True) for _ in range(4)]
    results = [tr.dropout(x) for x in leaves[:2]]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        results += [tr.dropout(x) for x in leaves[2:]]
    torch.stack(results).sum().backward()
    for x, y in zip(leaves, results, strict=True):
        assert_same(x.grad, y)


def test_the_default_dtype_is_not_remembered():
    assert tr.rand(3).dtype is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert tr.rand(3).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def outcome(call):
    try:
        return call().tolist()
    except (TypeError, ValueError) as error:
        return repr(error)


def test_both_paths_refuse_the_same_geometries():
    pick = random.Random(0)

    def shape():
        return [pick.randint(1, 3) for _ in range(pick.choice([1, 2, 2, 2, 2]))]

    calls = []
    for _ in range(1500):
        size, batch = shape(), shape()[: pick.choice([0, 0, 1])]
        window = pick.choice([None, tr.Window(shape(), [n - 2 for n in shape()])])
        source = {"key": tr.key(torch.ones(batch, dtype=torch.int64)), "window": window}
        target = torch.ones(30).as_strided(size, [pick.randint(0, 4) for _ in size])
        calls.append(partial(tr.uniform_, target, **source))
        mask = pick.choice([None, shape()])
        calls.append(partial(tr.dropout, torch.ones(size), mask_shape=mask, **source))
    actual = [outcome(call) for call in calls]
    with torch.device("cpu"):  # a mode forces the operators too
        assert actual == [outcome(call) for call in calls]
    assert 500 < sum(isinstance(each, list) for each in actual) < 2500


def test_everyday_spellings(agree):
    x = tr.randn(SHAPE)

    def run():
        torch.manual_seed(0)
        weight = tr.normal_(torch.nn.Parameter(x.clone()))
        return [weight, tr.randn_like(x), tr.rand(3, device=x.device), tr.gaussian_noise(x, 2)]

    agree(run)


def test_in_place(agree):
    def run():
        torch.manual_seed(0)
        leaf, plain = torch.ones(SHAPE, requires_grad=True), torch.ones(SHAPE)
        hidden = leaf * 2
        assert tr.dropout(hidden, inplace=True) is hidden
        assert (
            tr.dropout(plain[1:], inplace=True)._version == plain._version == hidden._version == 1
        )
        return [plain, hidden, *torch.autograd.grad(hidden.sum(), leaf)]

    agree(run)


def test_in_place_with_gaps_in_the_input_and_its_gradient():
    leaf = torch.ones(500, requires_grad=True)
    hidden, grad = (torch.empty_strided((500,), (3,)).copy_(x) for x in (leaf, leaf.detach()))
    tr.dropout(hidden, inplace=True).backward(grad)
    assert_same(leaf.grad, hidden)


@pytest.fixture(params=["direct", "operator"])
def either_path(request):
    with torch.profiler.profile() if request.param == "operator" else contextlib.nullcontext():
        yield


class Stops(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


def test_an_undefined_gradient_stays_undefined(either_path):
    x = torch.ones(8, requires_grad=True)
    Stops.apply(tr.dropout(x)).sum().backward()
    assert x.grad is None


def test_a_sparse_gradient_passes(either_path):
    x = torch.ones(4, 50, requires_grad=True)
    rows = torch.nn.functional.embedding(torch.tensor([2]), tr.dropout(x), sparse=True)
    rows.sum().backward()
    assert_same(x.grad[2:3], rows)


def test_a_freed_graph_is_refused(either_path):
    loss = tr.dropout(torch.ones(8, requires_grad=True)).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("rows", [slice(None), 1])
def test_a_key_inside_the_target_is_refused(rows, either_path):
    x = torch.zeros(2, 30, dtype=torch.float64)
    with pytest.raises(ValueError, match="overlaps"):
        tr.uniform_(x, key=x[rows, -2:].view(torch.int64))


def test_a_parameter_of_no_use_is_named(either_path):
    with pytest.raises(TypeError, match="dtype of std"):
        tr.normal(torch.ones(3), torch.ones(3).to(torch.float8_e5m2))


def test_a_negated_view_is_read_as_its_values():
    x = tr.rand(5, 6).neg()
    negated = torch._neg_view(x)
    for function in (tr.dropout, tr.bernoulli, tr.categorical, tr.shuffle, tr.dirichlet):
        assert_same(function(negated, key=ROW_KEYS), function(-x, key=ROW_KEYS))
    assert_same(tr.rand(5, key=torch._neg_view(ROW_KEYS)), tr.rand(5, key=-ROW_KEYS))


def test_a_write_does_not_reach_a_lazy_clone():
    x = torch.ones(99)
    assert_same(tr.normal_(x._lazy_clone(), key=tr.key(1)), tr.randn(99, key=tr.key(1)))
    assert (x == 1).all()


def test_a_subclass_sees_the_operator_and_is_kept():
    class Marked(torch.Tensor):
        pass

    x = torch.ones(5).as_subclass(Marked)
    assert all(type(f(x)) is Marked for f in (tr.dropout, tr.bernoulli, tr.shuffle, tr.normal_))


def test_no_call_leaks_a_reference():
    x, key, generator = torch.ones(4, 6, requires_grad=True), tr.key(1), tr.Generator(1)

    def run():
        for source in ({"key": key}, {"key": ROW_KEYS[:4]}, {"generator": generator}, {}):
            tr.dropout(x, mask_shape=(4, 1), **source), tr.normal_(x, **source)
            tr.normal(x, **source), tr.shuffle(x.detach(), 1, **source)
            outcome(partial(tr.normal, x, -1.0, **source))
        gc.collect()
        return [sys.getrefcount(each) for each in (x, key, generator, torch.float32, True)]

    assert [run() for _ in range(3)][1] == run()
