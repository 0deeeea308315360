"""Complex fills, which are real ones with an element's two parts in neighbouring positions."""

import math
from functools import partial

import pytest
import torch
from helpers import KEY, assert_mean, assert_moments, assert_same
from table import each_source, source

import torchrand as tr

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")
PARTS = {torch.cfloat: torch.float32, torch.cdouble: torch.float64, torch.chalf: torch.float16}
HALF = math.sqrt(0.5)
parts = torch.view_as_real


@each_source
@pytest.mark.parametrize("dtype", PARTS, ids=str)
def test_each_form_is_the_real_draw_of_the_parts(dtype, kind, device):
    new = partial(torch.empty, 5, 3, dtype=dtype, device=device)
    for call, function, params in [
        (partial(tr.rand, 3, 5, dtype=dtype, device=device), tr.uniform, (0, 1)),
        (partial(tr.randn, 3, 5, dtype=dtype, device=device), tr.normal, (0, HALF)),
        (partial(tr.randn, 3, 5, out=new().T), tr.normal, (0, HALF)),
        (partial(tr.rand_like, new().T), tr.uniform, (0, 1)),
        (partial(tr.uniform_, new().T, -1, 2), tr.uniform, (-1, 2)),
        (partial(tr.normal_, new().T, 1, 2), tr.normal, (1, 2 * HALF)),
    ]:
        drawn = call(**(given := source(kind)))
        following = tr.rand(3, **given)
        given = source(kind)
        expected = function(*params, (3, 5, 2), dtype=PARTS[dtype], device=device, **given)
        assert_same(parts(drawn), expected)
        assert_same(following, tr.rand(3, **given))


@pytest.mark.parametrize("normal_", [tr.normal_, torch.Tensor.normal_])
def test_the_meaning_is_torchs(normal_):
    z = normal_(torch.empty(200_000, dtype=torch.cdouble), 1.0, 3.0)
    for part in (z.real, z.imag):
        assert_moments(part, 1.0, 4.5)
    assert_mean((z.real - 1) * (z.imag - 1), 0.0)


def test_windows_batches_and_samples():
    randn = partial(tr.randn, dtype=complex)
    block = randn(2, 3, key=KEY, window=tr.Window((9, 9), (4, 5)))
    assert block.dtype is torch.cdouble and torch.equal(block, randn(9, 9, key=KEY)[4:6, 5:8])
    assert torch.equal(randn(2, key=tr.key([1, 2]))[1], randn((), key=tr.key(2)))
    runs = []
    for ids in ([4, 5], [5]):
        with tr.per_sample(KEY, ids, dim=-1):
            runs.append((randn(3, len(ids))[:, -1], randn(())))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_gradients_parameters_and_compiled_code():
    mean, std = (torch.full((3,), x, dtype=torch.float64, requires_grad=True) for x in (1.0, 2.0))
    draw = partial(tr.normal, dtype=torch.cdouble, key=KEY)
    assert torch.autograd.gradcheck(draw, (mean, std))
    assert torch.equal(draw(mean, std), draw(1.0, 2.0, 3))
    compiled = torch.compile(
        lambda x: tr.normal_(x.clone(), key=KEY), fullgraph=True, backend="aot_eager"
    )
    weight = torch.nn.Parameter(torch.empty(3, dtype=torch.cfloat))
    assert tr.normal_(weight, key=KEY).is_leaf and torch.equal(weight, compiled(weight.detach()))
    assert tr.randn(3, dtype=torch.cfloat, requires_grad=True).detach_().is_leaf


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda z, g: tr.normal_(z, 0, -1, generator=g), "std .* got -1$"),
        (lambda z, g: tr.uniform_(z[:1].expand(3), generator=g), r"itself \(shape \(3,\)"),
        (lambda z, g: tr.uniform_(z.conj(), generator=g), "conjugated view"),
        (lambda z, g: tr.uniform_(z[0], generator=[g, g]), r"shape \(\)"),
        (lambda z, g: tr.uniform_(z, generator=g, window=tr.Window((2,), (0,))), r"shape \(3,\)"),
    ],
)
def test_a_refusal_speaks_of_the_complex_tensor(call, words):
    z, g = torch.zeros(3, dtype=torch.cfloat), tr.Generator(0)
    with pytest.raises(ValueError, match=words):
        call(z, g)
    assert g.get_offset() == 0 and not z.any()
