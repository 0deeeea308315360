"""A large gumbel_softmax or dirichlet is drawn in pieces, which changes only its memory."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import KEY, assert_same, peak_bytes

import torchrand as tr
from torchrand._functions import chunked

SHAPE = 5, 37, 6
CALLS = {
    "soft": (partial(tr.gumbel_softmax, tau=0.7), [SHAPE]),
    "hard, along the longest": (partial(tr.gumbel_softmax, hard=True, dim=1), [SHAPE]),
    "one tau": (tr.gumbel_softmax, [SHAPE, ()]),
    "a tau for each row": (tr.gumbel_softmax, [SHAPE, (37, 1)]),
    "a tau for each class": (partial(tr.gumbel_softmax, dim=0), [SHAPE, (5, 1, 1)]),
    "dirichlet": (tr.dirichlet, [SHAPE]),
    "a shared concentration": (partial(tr.dirichlet, size=SHAPE[:2]), [(6,)]),
}
SOURCES = {
    "default": dict,
    "key": lambda: {"key": tr.key(5, 3)},
    "keys": lambda: {"key": tr.split(KEY, 5 * 37).view(5, 37, 2)},
    "Generator": lambda: {"generator": tr.Generator(3)},
    "generators": lambda: {"generator": tr.Generator(3).split(5)},
}


@pytest.fixture
def cut(monkeypatch):
    """Calling it makes every later draw of this test a large one."""
    return partial(monkeypatch.setattr, chunked, "_LEAST_ELEMENTS", {"cpu": 100, "cuda": 100})


def operands(shapes, dtype=torch.float64, device="cpu"):
    return [tr.uniform(0.5, 2, s, dtype=dtype, device=device).requires_grad_() for s in shapes]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("call", CALLS)
def test_values_gradients_and_the_next_draw_are_as_if_whole(call, dtype, source, cut, device):
    function, shapes = CALLS[call]
    inputs, v = operands(shapes, dtype, device), torch.randn(SHAPE).to(device, dtype)

    def run():
        torch.manual_seed(1)
        keywords = SOURCES[source]()
        y = function(*inputs, **keywords)
        return y, torch.autograd.grad(y, inputs, v), tr.rand(SHAPE, **keywords)

    whole = run()
    cut()
    y, gradients, following = run()
    assert "Pieces" in y.grad_fn.name() and y.is_contiguous()
    assert_same(y, whole[0])
    assert_same(following, whole[2])
    torch.testing.assert_close(gradients, whole[1])


def test_second_and_batched_derivatives(cut):
    cut()
    function, inputs = partial(tr.gumbel_softmax, key=KEY), operands([(40, 3), ()])
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True, fast_mode=True)


def test_the_logits_the_key_and_the_result_may_change_before_backward(cut):
    (x,), v = operands([SHAPE]), torch.randn(SHAPE, dtype=torch.float64)
    expected = torch.autograd.grad(tr.gumbel_softmax(x, key=KEY), x, v)
    cut()
    logits, key = x * 1, KEY.clone()
    y = tr.gumbel_softmax(logits, key=key)
    logits.zero_(), key.zero_(), y.add_(1)
    torch.testing.assert_close(torch.autograd.grad(y, x, v), expected)


@pytest.mark.parametrize("function", [tr.gumbel_softmax, tr.dirichlet])
def test_backward_twice_and_under_a_checkpoint(function, cut):
    cut()
    (x,), v = operands([SHAPE]), torch.randn(SHAPE, dtype=torch.float64)
    before, y = x.detach().clone(), function(x, key=KEY)
    (first,) = torch.autograd.grad(y, x, v, retain_graph=True)
    assert_same(torch.autograd.grad(y, x, v)[0], first)
    y = torch.utils.checkpoint.checkpoint(partial(function, key=KEY), x, use_reentrant=False)
    assert_same(torch.autograd.grad(y, x, v)[0], first)
    assert_same(x, before)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("function", [tr.gumbel_softmax, tr.dirichlet])
def test_backward_under_rounding_hooks_inference_mode_and_vmap(function, source, cut):
    (x,), v = operands([SHAPE], torch.float32), torch.randn(2, *SHAPE)

    def drawn():
        torch.manual_seed(1)
        return function(x, **SOURCES[source]())

    expected = torch.autograd.grad(drawn(), x, v[0])[0]
    cut()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: (t.dtype, t.float()), lambda packed: packed[1].to(packed[0])
    ):
        rounded = drawn()
    torch.testing.assert_close(torch.autograd.grad(rounded, x, v[0])[0], expected)
    y = drawn()
    mapped = torch.func.vmap(lambda w: torch.autograd.grad(y, x, w, retain_graph=True)[0])(v)
    torch.testing.assert_close(mapped[0], expected)
    with torch.inference_mode():
        torch.testing.assert_close(torch.autograd.grad(y, x, v[0])[0], expected)


@pytest.mark.parametrize("function", [tr.gumbel_softmax, tr.dirichlet])
def test_a_subclass_stays(function, cut):
    class Tagged(torch.Tensor):
        pass

    cut()
    assert type(function(torch.ones(SHAPE).as_subclass(Tagged))) is Tagged


def test_a_hook_sees_one_gradient(cut):
    cut()
    (a,), seen = operands([(6,)]), []
    a.register_hook(seen.append)
    tr.dirichlet(a, 100)[:, 0].sum().backward()
    assert len(seen) == 1


def test_a_bad_value_in_the_last_piece_moves_nothing(cut):
    cut()
    x, generator = torch.ones(SHAPE), tr.Generator(0)
    x[-1, -1, -1] = torch.nan
    for function in (tr.dirichlet, tr.gumbel_softmax):
        with pytest.raises(ValueError, match=function.__name__):
            function(x, generator=generator)
    assert generator.get_offset() == 0


@pytest.mark.parametrize("function", [tr.gumbel_softmax, tr.dirichlet])
@pytest.mark.parametrize("is_late", [False, True])
def test_backward_never_writes_what_a_hook_gave_it(function, is_late):
    """These hooks keep one tensor for equal ones, and that is the user's leaf."""
    (x,), v = operands([(64, 1000)], torch.float32), torch.randn(64, 1000)
    before, hooks = x.detach().clone(), (lambda _: None, lambda _: x.detach())
    expected = torch.autograd.grad(function(x, key=KEY), x, v)[0]
    with torch.enable_grad() if is_late else torch.autograd.graph.saved_tensors_hooks(*hooks):
        y = function(x, key=KEY)
    if is_late:
        y.grad_fn._raw_saved_tensors[0].register_hooks(*hooks)
    assert_same(torch.autograd.grad(y, x, v)[0], expected)
    assert_same(x, before)


def peak_of(function, x):
    def run():
        y = function(x)
        if x.requires_grad:
            y.backward(x.detach())

    x.grad = None
    return peak_bytes(run)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (tr.gumbel_softmax, F.gumbel_softmax),
        (tr.dirichlet, lambda a: torch.distributions.Dirichlet(a).rsample()),
    ],
    ids=["gumbel_softmax", "dirichlet"],
)
def test_the_peak_memory_is_no_more_than_stocks(ours, stock, trains):
    x = tr.uniform(1, 2, (2**15, 64)).requires_grad_(trains)
    assert peak_of(ours, x) <= peak_of(stock, x)
