"""add_noise_, against randn and torch's arithmetic."""

import itertools

import numpy as np
import pytest
import torch
from distribution_table import FLOATING
from helpers import KEY, allocations, assert_same, cpu_path, interrupted_after_the_write, threads
from update_cases import after_steps, blended, copy_of, mixed_tensors, with_noise

import torchrand as tr

KEYS, SCALES = tr.split(KEY, 3), [0.3, -1e-3, 2.0]


def expected(x, place, scales, keys, rounding="nearest"):
    total = x.cpu().to(torch.promote_types(x.dtype, torch.float32))
    for scale, key in zip(scales, keys, strict=True):
        total = total + scale * tr.randn(x.shape, dtype=total.dtype, key=tr.fold_in(key, place))
    if rounding == "nearest" or total.dtype is x.dtype:
        return total.to(x.dtype)
    seed = 0
    for scale, key in zip(scales, keys, strict=True):
        bits = torch.tensor(scale).view(torch.uint32).item()
        seed = (seed * 0x9E3779B97F4A7C15 + tr.fold_in(key, place)[0].item() + bits) % 2**64
    return tr.stochastic_round(total, x.dtype, key=tr.key(seed))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("terms", [1, 3])
@pytest.mark.parametrize("has_base", [False, True])
def test_mixed_lists(rounding, terms, has_base, device):
    before = mixed_tensors(device, FLOATING) + mixed_tensors()[:4]
    tensors = [x.new_empty(x.shape) if has_base else copy_of(x) for x in before]
    scale, key = (SCALES, KEYS) if terms > 1 else (SCALES[0], KEYS[0])
    base = iter(before) if has_base else None
    tr.add_noise_(iter(tensors), scale, key=key, base=base, rounding=rounding)
    for i, (x, was) in enumerate(zip(tensors, before, strict=True)):
        assert_same(x, expected(was, i, SCALES[:terms], KEYS[:terms], rounding))


@pytest.mark.parametrize("update", [with_noise, after_steps, blended])
def test_every_path_and_thread_count_gives_the_same_bits(update, device):
    def tensors(device="cpu"):
        return [*mixed_tensors(device), tr.randn(301, 333, key=KEY).bfloat16().to(device).T]

    wanted = update(tensors(), sharded=True)
    for path in tr.info()["cpu_paths"]:
        for count in 1, 3:
            with cpu_path(path), threads(count):
                assert_same(update(tensors(device), sharded=True), wanted)


def test_a_key_that_is_used_again_with_another_scale_has_other_coins():
    x, exact = torch.ones(9999, dtype=torch.bfloat16), torch.ones(9999)
    for step in range(200):
        for each in x, exact:
            tr.add_noise_(each, 1e-4 + step * 1e-9, key=KEY, rounding="stochastic")
    assert (x - exact).abs().max() < 0.1


def test_a_window_is_a_block_of_the_whole():
    whole, part = torch.zeros(9, 50), torch.zeros(4, 21)
    tr.add_noise_(whole, 1, key=KEY)
    torch.ops.torchrand.add_noise_([part], KEY, torch.ones(()), None, False, [9, 50], [2, 7])
    assert_same(part, whole[2:6, 7:28])


def test_a_base_undoes_a_perturbation_and_nothing_is_allocated():
    base = tr.randn(2**16, key=KEY).bfloat16()
    x = base.clone()
    assert allocations(lambda: tr.add_noise_(x, torch.tensor(SCALES), key=KEYS, base=base)) == []
    for scale, key in (0.0, KEY), ([], KEYS[:0]):
        assert not torch.equal(x.add_(1), base)
        tr.add_noise_(x, scale, key=key, base=base, rounding="stochastic")
        assert_same(x, base)


def test_it_writes_as_an_initialiser_does():
    layer = torch.nn.Linear(3, 3)
    loss = layer(torch.ones(3, requires_grad=True)).sum()
    for context in tr.record(), tr.override(), tr.per_sample(KEY, [1, 2]):
        before = layer.bias.detach().clone()
        with context:
            tr.add_noise_(layer.parameters(), 0.5, key=KEY)
        assert_same(layer.bias, expected(before, 1, [0.5], [KEY]))
    assert layer.weight.is_leaf and layer.weight.requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with tr.record() as draws:
        for _ in range(2):
            tr.add_noise_(layer.parameters(), SCALES, key=KEYS)
    assert draws.overlaps() == [(0, 2), (1, 3)]
    tr.add_noise_([], 1.0, key=KEY), tr.add_noise_(torch.empty(3, device="meta"), 1.0, key=KEY)


def test_views_that_interleave_are_no_overlap():
    x = torch.zeros(6, 10)
    tr.add_noise_(x.split(5, 1), 1.0, key=KEY)
    assert_same(x[:, 5:], expected(torch.zeros(6, 5), 1, [1.0], [KEY]))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled(backend):
    def function(tensors, scale, key):
        before = tensors[0] * 2
        tr.add_noise_(tensors, scale, key=key, rounding="nearest")
        return before + tensors[0]

    ours, theirs = ([torch.ones(9), torch.ones(3, 4).bfloat16()] for _ in range(2))
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for scale in 0.5, -0.25, 2.0:
        assert_same(compiled(ours, scale, KEY), function(theirs, scale, KEY))
    assert_same(ours[1], theirs[1])
    torch.library.opcheck(torch.ops.torchrand.add_noise_, (ours, KEYS, torch.tensor(SCALES)))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_inside", [False, True])
def test_compiled_code_refuses_views_that_overlap(backend, is_inside):
    def function(x, y):
        x = x * 2 if is_inside else x
        tr.add_noise_([x[:6], x[3:]] if is_inside else [x, y], 1.0, key=KEY)
        return x

    torch.compiler.reset()
    compiled, x = torch.compile(function, backend=backend, fullgraph=True), torch.ones(9)
    if not is_inside:
        compiled(torch.ones(6), torch.ones(6))
    with pytest.raises((ValueError, RuntimeError), match="overlaps"):
        compiled(x[: 9 if is_inside else 6], x[3:])
    assert (x == 1).all()


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_takes_views_that_interleave(dynamic):
    def function(x):
        x = x * 2
        tr.add_noise_([x[:, :2], x[:, 2:]], 1.0, key=KEY)
        return x

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_same(compiled(torch.ones(3, 5)), function(torch.ones(3, 5)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_scale_that_is_an_element_of_the_tensor(dtype):
    x = torch.full((5000,), 0.5, dtype=dtype)
    wanted = expected(x, 0, [0.5], [KEY])
    tr.add_noise_(x, x[0], key=KEY)
    assert_same(x, wanted)


@pytest.mark.parametrize("scale", [np.array(0.5), np.float32(0.5), np.array([0.5])])
def test_numpys_scales(scale):
    tr.add_noise_(x := torch.ones(9), scale, key=KEY[None] if scale.ndim else KEY)
    assert_same(x, expected(torch.ones(9), 0, [0.5], [KEY]))


def test_an_interrupt_leaves_autograd_told_of_the_write():
    x = torch.zeros(9)
    interrupted_after_the_write(lambda: tr.add_noise_(x, 1.0, key=KEY))
    assert x.all() and x._version == 1


@pytest.mark.cuda
@pytest.mark.parametrize("scale", [0.5, [0.5]])
def test_with_a_key_on_the_gpu_it_is_captured(scale):
    x, key, graph = torch.ones(9, device="cuda"), KEYS[:1].cuda(), torch.cuda.CUDAGraph()
    tr.add_noise_(x.clone(), scale, key=key)
    with torch.cuda.graph(graph):
        tr.add_noise_(x, scale, key=key)
    key.copy_(KEY), graph.replay()
    assert_same(x, expected(torch.ones(9), 0, [0.5], [KEY]))


with torch.inference_mode():
    FROZEN = torch.ones(3)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda x: {"tensors": [x, x]}, ValueError),
        (lambda x: {"tensors": [x, x.detach()]}, ValueError),
        (lambda x: {"tensors": [x, x[2:]]}, ValueError),
        (lambda x: {"tensors": [x, torch.ones(1).expand(3)]}, ValueError),
        (lambda x: {"tensors": [x, torch.ones(3).long()]}, TypeError),
        (lambda x: {"tensors": [x, torch.ones(3).to_sparse()]}, TypeError),
        (lambda x: {"tensors": [x, torch.ones(3).cfloat()]}, TypeError),
        (lambda x: {"tensors": [x, 1.0]}, TypeError),
        (lambda x: {"tensors": [x, FROZEN]}, RuntimeError),
        (lambda x: {"tensors": 3}, TypeError),
        (lambda x: {"base": []}, ValueError),
        (lambda x: {"base": [x[:3]]}, ValueError),
        (lambda x: {"base": [x.double()]}, ValueError),
        (lambda x: {"tensors": [x[:2], x[2:]], "base": [x[2:], x[:2]]}, ValueError),
        (lambda x: {"scale": SCALES}, ValueError),
        (lambda x: {"scale": SCALES[:2], "key": KEYS}, ValueError),
        (lambda x: {"scale": float("nan")}, ValueError),
        (lambda x: {"scale": 1e39}, ValueError),
        (lambda x: {"scale": "1"}, TypeError),
        (lambda x: {"key": KEYS[None]}, ValueError),
        (lambda x: {"rounding": "up"}, ValueError),
        (lambda x: {"tensors": [x, torch.ones(3).bfloat16()]}, ValueError),
        (lambda x: {"tensors": [x, torch.ones(3).half()]}, ValueError),
        (lambda x: {"tensors": {"weight": x}}, TypeError),
        (lambda x: dict.fromkeys(["tensors", "base"], (x, torch.ones(3).half())), ValueError),
        (lambda x: {"tensors": {x}}, TypeError),
        (lambda x: {"scale": {1.0: 2.0}, "key": KEYS[:1]}, TypeError),
        (lambda x: {"scale": range(10**30)}, ValueError),
        (lambda x: {"tensors": itertools.repeat(x)}, ValueError),
    ],
)
def test_bad_arguments_change_nothing(change, error):
    x = torch.ones(4)
    with pytest.raises(error, match=r"torchrand\.add_noise_"):
        tr.add_noise_(**{"tensors": [x], "scale": 1.0, "key": KEY} | change(x))
    assert (x == 1).all()
