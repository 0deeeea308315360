"""Attention: its values, its memory, its refusals, and what it works with."""

import operator
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attention_cases import CASES, CAUSAL, GROUPED, Case, P, bias, ours, reference, seen
from distribution_table import FLOATING
from helpers import (
    KEY,
    allocations,
    assert_same,
    cpu_path,
    each_dropout_conversion,
    peak_bytes,
    python,
    saved_bytes,
    threads,
)
from table import each_source, source
from torch.func import grad, hessian, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

import torchrand as tr
from torchrand._attention import blockwise, on_cpu


def operands(*shape, dtype=torch.float64, device="cpu"):
    new = partial(tr.randn, shape or (2, 2, 5, 4), dtype=dtype, device=device, requires_grad=True)
    return [new(key=tr.key(i)) for i in range(3)]


def both_ways(function, xs):
    out = function(*xs)
    return out, *torch.autograd.grad(out.square().sum(), xs)


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_against_float64(case, dtype, device):
    CASES[case].check(dtype, device)


@pytest.mark.parametrize(
    ("keys", "dtype"), [(1000, torch.float64), (37, torch.float64), (50, torch.bfloat16)]
)
@pytest.mark.parametrize("case", CASES)
def test_the_gpus_blockwise_path_in_many_small_blocks(case, keys, dtype, monkeypatch):
    monkeypatch.setattr(on_cpu, "runs", lambda _: False)
    monkeypatch.setattr(blockwise, "_MOST_KEYS", keys)
    monkeypatch.setattr(blockwise, "_SCORES", 64)
    monkeypatch.setattr(blockwise, "_LEAST_ROWS", 7)
    CASES[case].check(dtype)


@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_the_mask_is_dropouts_and_a_generator_advances_alike(dtype, device):
    q = torch.zeros(2, 3, 70, 16, dtype=dtype, device=device)
    first, second = tr.Generator(1), tr.Generator(1)
    weights = ours(q, q[:, :, :64], torch.eye(64, dtype=dtype, device=device), generator=first)
    assert_same(weights != 0, tr.dropout(torch.ones(2, 3, 70, 64), P, generator=second) != 0)
    assert first.get_offset() == second.get_offset()


def test_the_blocks_of_windows_make_the_whole():
    q, k, v = operands(4, 3, 10, 4)
    g, window = tr.Generator(1), tr.Window((4, 3, 10, 10), (2, 1, 6, 0))
    block = ours(q[2:, 1:, 6:], k[2:, 1:], v[2:, 1:], generator=g, window=window)
    assert_close(block, ours(q, k, v, key=tr.key(1))[2:, 1:, 6:])
    assert g.get_offset() == 4 * 3 * 10 * 10


def test_no_dropout_is_stocks_and_draws_nothing():
    xs, g, state = operands(), tr.Generator(0), torch.get_rng_state()
    for keywords in ({}, {"generator": g}):
        actual = tr.scaled_dot_product_attention(*xs, is_causal=True, **keywords)
        assert_same(actual, F.scaled_dot_product_attention(*xs, is_causal=True))
    assert g.get_offset() == 0 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_torchs_causal_biases(bias, diagonal):
    q, k, v = operands()
    mask = torch.ones(3, 5, dtype=torch.bool).tril(diagonal)
    expected = reference(q[..., :3, :], k, v, mask, key=KEY)
    assert_close(ours(q[..., :3, :], k, v, bias(3, 5), key=KEY), expected)


def test_heads_of_no_width():
    q, _, v = operands()
    assert_close(ours(q[..., :0], q[..., :0], v, key=KEY), reference(q * 0, q, v, key=KEY))


def test_dropping_everything():
    found = both_ways(partial(tr.scaled_dot_product_attention, dropout_p=1.0), operands())
    assert not any(x.any() for x in found)


@pytest.mark.parametrize("shapes", [(0, 3, 4, 2), (2, 0, 4, 2), (2, 3, 0, 2), (2, 3, 4, 0)])
def test_empty_operands_are_as_in_stock(shapes):
    batch, length, keys, width = shapes
    xs = torch.ones(batch, length, 2), torch.ones(batch, keys, 2), torch.ones(batch, keys, width)
    assert_same(ours(*xs), F.scaled_dot_product_attention(*xs, dropout_p=P))


def test_a_row_of_the_least_float_sees_every_key_as_in_stock(device):
    q, k, _ = operands(1, 1, 16, 16, dtype=torch.bfloat16, device=device)
    mask = q.new_full((16, 16), torch.finfo(q.dtype).min)
    eye = torch.eye(16, dtype=q.dtype, device=device, requires_grad=True)
    weights = ours(q, k, eye, mask, key=KEY)
    assert_close(weights.cpu(), tr.dropout(torch.full(q.shape, 1 / 16), P, key=KEY).to(q.dtype))
    assert_close(torch.autograd.grad(weights.sum(), eye)[0][:, 0], weights[0, 0].sum(0))


def test_memory_grows_with_the_length():
    def measure(length):
        xs = operands(1, 1, length, 8, dtype=torch.float32)
        largest = max(allocations(lambda: both_ways(ours, xs)))
        return largest, saved_bytes(lambda: ours(*xs))

    (first, _), (second, saved) = measure(2048), measure(4096)
    assert second <= 2 * first and saved == 3 * 4096 * 8 * 4


@pytest.mark.parametrize("path", tr.info()["cpu_paths"])
@pytest.mark.parametrize("length", [47, 300, 1100])
def test_every_cpu_path_on_any_threads(path, length):
    """The bias is shared, so threads would race for its gradient."""
    xs = [*operands(3, 2, length, 5), tr.randn(2, 1, length, key=KEY).double().requires_grad_()]
    found = []
    for count in 1, 3:
        with cpu_path(path), threads(count):
            found.append(both_ways(partial(ours, key=KEY), xs))
    assert_close(found[0], found[1], rtol=0, atol=0)
    assert_close(found[0], both_ways(partial(reference, key=KEY), xs))


LONG = {
    "more blocks than a thread holds": Case((2, 1, 50, 5), (2, 1, 5000, 5)),
    "causal": Case((1, 2, 2100, 4), (1, 1, 2100, 4), options=CAUSAL | GROUPED),
    "whole blocks unseen": Case((2, 1, 9, 4), (2, 1, 5000, 4), mask=seen(9, 5000)),
    "a bias for each query": Case((2, 1, 9, 4), (2, 1, 3000, 4), None, bias(9, 1), {}, True),
    "a bias for all": Case((3, 2, 9, 4), (3, 2, 5000, 4), None, bias(9, 5000), {}, True),
    "one head of keys": Case((1, 6, 130, 7), (1, 1, 130, 7), options=GROUPED),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", LONG)
def test_threads_that_share_a_group_give_what_one_does(case, dtype):
    LONG[case].check(dtype)
    found = []
    for count in 1, 2, 5:
        with threads(count):
            found.append(LONG[case].both_ways(ours, dtype))
    assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("scale", [0.3, -0.7, 1e-30, 0.0])
@pytest.mark.parametrize("width", [1, 7, 64, 300])
def test_bfloat16_is_float32_rounded_once(width, scale):
    """Some CPUs multiply bfloat16 numbers in pairs, and must lose nothing by that."""
    case = Case((2, 50, width), (2, 70, width), options={"scale": scale / width**0.5})
    wide = case.both_ways(ours, torch.bfloat16, precision=torch.float32)
    for narrow, exact in zip(case.both_ways(ours, torch.bfloat16), wide, strict=True):
        assert_close(narrow.float(), exact, rtol=2**-8, atol=1e-5 * float(exact.abs().max()))


WORKING_MEMORY = """
import re, torch, torchrand as tr
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
for keys, width, threads, learns in {}:
    torch.set_num_threads(threads)
    q, k = (torch.ones(1, 1, n, width, requires_grad=learns) for n in (768, keys))
    open("/proc/self/clear_refs", "w").write("5")  # which resets the peak
    before, out = peak(), tr.scaled_dot_product_attention(q, k, k, None, 0.1)
    learns and out.backward(out)
    print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_the_threads():
    runs = [(100_000, 64, threads, learns) for learns in (False, True) for threads in (1, 16)]
    result = python("-c", WORKING_MEMORY.format([*runs, (400_000, 8, 16, False)]))
    alone, shared, back_alone, back_shared, narrow = map(float, result.stdout.split())
    assert 40 < alone < 70 and shared < alone + 10 and back_shared < back_alone + 10
    assert narrow < 100


def test_the_gpus_causal_blocks_skip_what_they_cannot_see(monkeypatch):
    monkeypatch.setattr(on_cpu, "runs", lambda _: False)
    xs = operands(1, 1, 1024, 8)

    def operations(**options):
        with torch.profiler.profile(record_shapes=True) as profile:
            both_ways(partial(ours, **options), xs)
        shapes = [e.input_shapes[0] for e in profile.events() if e.name == "aten::softmax"]
        return sum(torch.Size(shape).numel() for shape in shapes)

    assert 0 < operations(is_causal=True) <= 0.6 * operations()


def test_the_result_may_be_changed_in_place():
    xs = operands()
    expected = both_ways(lambda *xs: reference(*xs, key=KEY) * 2, xs)
    assert_close(both_ways(lambda *xs: ours(*xs, key=KEY).mul_(2), xs), expected)


def test_autocast(device):
    q, k, v = operands(dtype=torch.float32, device=device)
    with torch.autocast(device, torch.bfloat16):
        found = both_ways(lambda q, k, v: ours(q, k.bfloat16(), v, key=KEY), (q, k, v))
        assert ours(*operands(device=device)).dtype is torch.float64
    assert [x.dtype for x in found] == [torch.bfloat16, *[torch.float32] * 3]
    expected = both_ways(partial(reference, key=KEY), operands(dtype=torch.float32))
    assert_close(found, expected, check_dtype=False, check_device=False, atol=0.1, rtol=0.05)


X = torch.ones(2, 4, 3, 8)
BAD = {
    "dtypes": ((X, X.double(), X), {}),
    "integers": ((X.long(),) * 3, {}),
    "one dimension": ((X[0, 0, 0],) * 3, {}),
    "widths": ((X, X[..., :4], X), {}),
    "lengths": ((X, X, X[:, :, :2]), {}),
    "batches": ((X, X[:, :2], X[:, :2]), {}),
    "the batch of values": ((X, X, X[:, :2]), {}),
    "groups": ((X, X[:, :3], X[:, :3]), {"enable_gqa": True}),
    "an integer mask": ((X, X, X), {"attn_mask": torch.ones(3, 3, dtype=torch.int64)}),
    "a mask's shape": ((X, X, X), {"attn_mask": torch.ones(3, 4)}),
    "a larger mask": ((X, X, X), {"attn_mask": torch.ones(5, 2, 4, 3, 3)}),
    "two masks": ((X, X, X), {"attn_mask": torch.ones(3, 3), "is_causal": True}),
    "the rate": ((X, X, X), {"dropout_p": 1.5}),
    "no tensor": ((X, None, X), {}),
    "the scale": ((X, X, X), {"scale": "large"}),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_arguments_raise_what_stock_does(name):
    xs, options = BAD[name][0], {"dropout_p": 0.5, **BAD[name][1]}
    with pytest.raises((RuntimeError, TypeError)) as stock:
        F.scaled_dot_product_attention(*xs, **options)
    g = tr.Generator(0)
    with pytest.raises(stock.type, match=r"torchrand\.scaled_dot_product_attention"):
        tr.scaled_dot_product_attention(*xs, **options, generator=g)
    assert g.get_offset() == 0


def test_higher_derivatives_and_forward_mode():
    xs = [*operands(1, 2, 3, 2), tr.randn(3, 3, dtype=torch.float64, requires_grad=True)]
    function = partial(ours, key=KEY)
    assert torch.autograd.gradcheck(function, xs, check_forward_ad=True, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(function, xs)
    q, k, v = (x.detach() for x in xs[:3])
    for second in (hessian, lambda f: grad(lambda x: grad(f)(x).square().sum())):
        actual, expected = (
            second(lambda q, f=f: f(q, k, v, key=KEY).square().sum())(q) for f in (ours, reference)
        )
        assert_close(actual, expected)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_of_gradients_is_a_loop(randomness):
    (q, k, v), mask = operands(3, 2, 5, 4), bias(5, 5).double()

    def gradients(q, g):
        loss = lambda q, k, mask: ours(q, k, v[0], mask, generator=g).square().sum()  # noqa: E731
        return grad(loss, (0, 1, 2))(q, k[0], mask)

    shared = tr.Generator(1)
    rows = [gradients(x, tr.Generator(1) if randomness == "same" else shared) for x in q]
    mapped = vmap(partial(gradients, g=tr.Generator(1)), 1, randomness=randomness)(q.movedim(0, 1))
    assert_close(mapped, tuple(map(torch.stack, zip(*rows, strict=True))))


@each_source
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(kind, reentrant):
    def run(wrap):
        xs = operands()
        wrap(partial(ours, is_causal=True, **source(kind)), *xs).square().sum().backward()
        return [x.grad for x in xs]

    expected = run(lambda function, *xs: function(*xs))
    assert_close(run(partial(tr.checkpoint, use_reentrant=reentrant)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiled_with_any_length(dtype, device):
    def model(x, mask):
        q, k, v = (each.transpose(1, 2) for each in x.unbind(2))
        return ours(q, k[:, :2], v[:, :2], mask, enable_gqa=True).transpose(1, 2).flatten(2)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for length, stance in ((9, "default"), (13, "fail_on_recompile")):
        x = operands(3, length, 3, 4, 16, dtype=dtype, device=device)[0]
        xs = x, bias(length, length).to(x).requires_grad_()
        results = []
        for function in (model, compiled):
            torch.manual_seed(length)
            with torch.compiler.set_stance(stance):
                results.append(both_ways(function, xs))
        assert_close(*results, rtol=0, atol=0)


def test_the_operator(device):
    overloads, xs = torch.ops.torchrand.scaled_dot_product_attention, operands(device=device)
    mask, window = seen(5, 5).to(device), tr.Window((3, 3, 6, 6), (1, 0, 1, 0))
    args = *xs, KEY, mask, P, False, 0.7, False, *window
    assert_same(overloads(*args), ours(*xs, mask, scale=0.7, key=KEY, window=window))
    torch.library.opcheck(overloads.default, args)


@each_dropout_conversion
def test_stocks_call_is_served_with_no_matrix(converted):
    xs, stock = operands(1, 2, 64, 4), partial(F.scaled_dot_product_attention, dropout_p=P)
    torch.manual_seed(1)
    expected = both_ways(ours, xs)
    torch.manual_seed(1)
    with converted():
        assert_close(both_ways(stock, xs), expected, rtol=0, atol=0)
        assert saved_bytes(lambda: stock(*xs)) == sum(x.nbytes for x in xs)


def test_long_rows_are_cut():
    q, k = torch.ones(1, 1, 256, 16), torch.ones(1, 1, 400_000, 16)
    assert peak_bytes(lambda: ours(q, k, k)) < 25 * 2**20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("written", range(4), ids=["q", "k", "v", "mask"])
def test_an_operand_may_be_written_afterwards(written, dtype):
    leaves = operands(dtype=dtype)

    def run(writes):
        xs = [*(x * 1 for x in leaves), bias(5, 5).expand(2, 2, 5, 5)]
        out = ours(*xs, key=KEY)
        if writes:
            xs[written][0, 0].add_(out[0, 0, :, :1].detach())
        return torch.autograd.grad(out.square().sum(), leaves)

    assert_close(run(True), run(False), rtol=0, atol=0)


@each_dropout_conversion
@pytest.mark.parametrize("compiled", [False, True])
def test_a_residual_in_place(converted, compiled):
    def block(x, c, add):
        x = x * 1
        return add(x, F.scaled_dot_product_attention(x, c, c, dropout_p=0.1))

    runs, wrap = [], partial(torch.compile, backend="aot_eager") if compiled else partial
    for add in (operator.iadd, operator.add):
        torch.manual_seed(0)
        with converted():
            runs.append(both_ways(wrap(partial(block, add=add)), operands()[:2]))
    assert_close(*runs)


def test_layers_share_their_copy_of_a_mask_only_while_it_is_the_same():
    xs, mask = operands(), seen(5, 5)

    def kept():
        return ours(*xs, mask).grad_fn.saved_tensors[3]

    first, second = kept(), kept()
    assert first.data_ptr() == second.data_ptr() != mask.data_ptr()
    mask.data[0].logical_not_()  # which no version shows
    assert_same(kept()[0, 0], mask)


EXTREMES = {
    "a product that overflows before its scale": (2.0**61, 2.0**62, 1 / 16),
    "queries that overflow with the whole scale": (1e38, 1e-38, 9.0),
    "keys of -inf": (1.0, -torch.inf, None),
    "a negative scale": (1.0, 2.0, -0.5),
}


@pytest.mark.parametrize("keys", [2, 1000, None], ids=["cut", "whole", "native"])
@pytest.mark.parametrize("name", EXTREMES)
def test_extremes_are_finite_as_in_stock(name, keys, monkeypatch):
    monkeypatch.setattr(on_cpu, "runs", lambda _: keys is None)
    monkeypatch.setattr(blockwise, "_SCORES", 64)
    monkeypatch.setattr(blockwise, "_MOST_KEYS", keys)
    *values, scale = EXTREMES[name]
    q, k = (torch.full((1, 1, 5, 64), value) for value in values)
    with sdpa_kernel(SDPBackend.MATH):
        weights = F.scaled_dot_product_attention(q, k, torch.eye(5), scale=scale)
    attend, expected = partial(ours, scale=scale, key=KEY), tr.dropout(weights, P, key=KEY)
    assert expected.isfinite().all() and ours(*[torch.full_like(q, 3e18)] * 3).isfinite().all()
    assert_close(attend(q, k, torch.eye(5)), expected)
    assert_close(torch.func.jvp(partial(attend, q, k), *[(torch.eye(5),)] * 2)[0], expected)


@pytest.mark.parametrize(
    ("dtype", "low"), [(torch.bfloat16, torch.finfo(torch.float32).min), (torch.float16, -1e9)]
)
def test_a_mask_that_autocast_makes_infinite_gives_zero_as_in_stock(dtype, low):
    xs, mask = operands(dtype=torch.float32), torch.zeros(5, 5).index_fill(0, torch.tensor(1), low)
    with torch.autocast("cpu", dtype):
        for attention in (ours, partial(F.scaled_dot_product_attention, dropout_p=P)):
            assert attention(*xs, mask).any(-1).any(0).any(0).tolist() == [1, 0, 1, 1, 1]


def test_a_scale_beyond_float32_moves_nothing():
    g = tr.Generator(0)
    with pytest.raises(ValueError, match="scale must be in float32's range"):
        ours(X, X, X, scale=-1e39, generator=g)
    assert g.get_offset() == 0 and ours(*operands(), scale=1e39).isfinite().all()


def test_more_dimensions_than_the_entry_takes():
    x = tr.randn(3, 4, key=KEY)
    many = x[(None,) * 30]
    assert_close(ours(many, many, many, key=KEY).view(3, 4), ours(x, x, x, key=KEY))
