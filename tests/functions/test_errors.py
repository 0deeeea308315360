"""Bad input gets a clear error, after which nothing was written and no generator moved."""

import contextlib
import math
from functools import partial

import pytest
import torch
from distribution_table import FILLS, FLOATING
from helpers import KEY, assert_same
from table import DRAWS, PERTURBATIONS, each, each_params

import torchrand as tr
from torchrand._arguments.dtypes import REAL
from torchrand._kernels import cuda
from torchrand._kernels.native import Sampler, entry


@contextlib.contextmanager
def refused(error, match):
    """Gives a Generator, and checks that neither it nor torch's moved."""
    generator, state = tr.Generator(1), torch.get_rng_state()
    with pytest.raises(error, match=match):
        yield generator
    assert generator.get_offset() == 0
    assert_same(torch.get_rng_state(), state)


@each_params(FILLS, "bad")
def test_bad_parameters(draw, params):
    names = "|".join(
        a.name for a in getattr(torch.ops.torchrand, draw.name).default._schema.arguments
    )
    message = rf"torchrand\.{draw.name}_?: ({names}) .*got "
    out, fill = torch.zeros(3000, dtype=draw.dtypes[0]), getattr(tr, draw.name + "_")
    with refused(ValueError, message):
        draw.function(*params, 0)
    with refused(ValueError, message) as g:
        fill(out, *params, generator=g)
    kind = torch.int64 if draw.name == "randint" else torch.float64
    hidden = torch.tensor([draw.params[0]] * 2999 + [params], dtype=kind)
    with refused(ValueError, message) as g:
        fill(out, *hidden.unbind(1), generator=g)
    assert not out.any()


@each([fill for fill in FILLS if fill.name != "randint"])
def test_python_and_the_kernels_refuse_the_same_numbers(draw):
    edges = [
        0,
        5e-324,
        1e-45,
        1e-4,
        0.1,
        0.1001,
        1,
        1 + 1e-9,
        10,
        32767,
        32768,
        65504,
        65505,
        1e8,
        2.0**53,
    ]
    edges += [1e16, 3.4e38, 3.5e38, 1.7e308, math.inf, math.nan]
    edges = torch.tensor([*edges, *[-x for x in edges[1::3]]], dtype=torch.float64)
    sampler = Sampler(draw.name, REAL, REAL)
    for dtype in draw.dtypes:
        for params in edges[torch.randint(len(edges), (300, len(draw.params[0])))]:
            try:
                draw.function(*params.tolist(), 0, dtype=dtype, device="meta")
                valid = True
            except ValueError:
                valid = False
            assert valid == (entry.find_invalid(sampler, dtype, params.unbind()) < 0), (
                params,
                dtype,
            )


@each(DRAWS)
def test_bad_sources_and_windows(draw):
    for error, match, source in [
        (ValueError, "not both", {"key": KEY, "generator": tr.Generator(0)}),
        (TypeError, "key", {"key": 5}),
        (TypeError, "key", {"key": KEY.int()}),
        (ValueError, "key", {"key": torch.zeros(3, dtype=torch.int64)}),
        (ValueError, "key", {"key": KEY[0]}),
        (ValueError, "key", {"key": tr.split(KEY, 4)}),
        (ValueError, "key", {"key": KEY.expand(2, 3, 1, 2)}),
        (TypeError, "generator", {"generator": 5}),
        (TypeError, "generator", {"generator": [torch.default_generator, None]}),
        (ValueError, "generator", {"generator": [torch.default_generator] * 3}),
        (TypeError, "window", {"window": ((4, 4), (0, 0))}),
        (ValueError, "window", {"window": tr.Window((4, 4), (3, 0))}),
        (ValueError, "window", {"window": tr.Window((4, 4), (-1, 0))}),
        (ValueError, "window", {"window": tr.Window((4,), (0,))}),
        (ValueError, "window", {"window": tr.Window((2**40, 2**40), (0, 0))}),
    ]:
        with refused(error, rf"torchrand\.{draw.name}: .*{match}"):
            draw((2, 3), **source)


@each(FILLS)
def test_bad_fills(draw):
    first, *rest = draw.params[0]
    lacking = torch.float8_e5m2 if draw.name in ("uniform", "normal") else torch.complex64
    for error, match, call in [
        (ValueError, "size .*-1", lambda: draw((2, -1))),
        (TypeError, "size", lambda: draw((2.0,))),
        (TypeError, "size", lambda: draw("2")),
        (TypeError, "size", lambda: draw(torch.ones(2))),
        (ValueError, "size", lambda: draw(torch.ones(1, 2, dtype=torch.int64))),
        (TypeError, "dtype", lambda: draw((2,), lacking)),
        (TypeError, "dtype", lambda: draw((2,), 0)),
        (ValueError, "device", lambda: draw((2,), device="nowhere")),
        (TypeError, "str", lambda: draw.function("1", *rest, 3)),
        (TypeError, "complex", lambda: draw.function(1j, *rest, 3)),
        (TypeError, "complex", lambda: draw.function(torch.ones(3, dtype=torch.cfloat), *rest, 3)),
        (ValueError, "broadcast", lambda: draw.function(torch.full((2,), first), *rest, 3)),
        (TypeError, "tensor", lambda: draw.over([0.0])),
        (TypeError, "sparse", lambda: draw.over(torch.ones(3).to_sparse())),
        (
            ValueError,
            "overlaps itself",
            lambda: draw.over(torch.ones(1, dtype=draw.dtypes[0]).expand(3)),
        ),
    ]:
        with refused(error, rf"torchrand\.{draw.name}_?: .*{match}"):
            call()


@each(PERTURBATIONS)
def test_bad_perturbations(draw):
    function, x = getattr(tr, draw.name), torch.ones(2, 3)
    for error, tensor, numbers in [
        (ValueError, x, (-0.1,)),
        (ValueError, x, (math.nan,)),
        (ValueError, x, (math.inf,)),
        (TypeError, x, ("0.5",)),
        (TypeError, x, (torch.full((3,), 0.5, dtype=torch.cfloat),)),
        (TypeError, x.long(), draw.numbers),
        (TypeError, x.cfloat(), draw.numbers),
        (TypeError, x.to_sparse(), draw.numbers),
        (TypeError, [1.0], draw.numbers),
    ]:
        with refused(error, rf"torchrand\.{draw.name}: ") as g:
            function(*[tensor] * draw.inputs, *numbers, **dict(draw.options), generator=g)


def test_bad_dropouts():
    x = torch.ones(4, 6)
    for error, match, options in [
        (ValueError, r"p must be in \[0, 1\], got 1.5", {"p": 1.5, "training": False}),
        (ValueError, "mask_shape", {"mask_shape": (2, 6)}),
        (ValueError, "mask_shape", {"mask_shape": (1, 4, 6)}),
        (ValueError, "out", {"out": torch.ones(6, 4)}),
        (ValueError, "out", {"out": x.to("meta")}),
        (TypeError, "out", {"out": x.double()}),
        (ValueError, "not both", {"out": x, "inplace": True}),
        (TypeError, "training", {"training": "no"}),
    ]:
        with refused(error, match) as g:
            tr.dropout(x, **options, generator=g)
    with refused(ValueError, "broadcast together"):
        tr.normal(torch.ones(2), torch.ones(3))
    with refused(ValueError, "mean must be on cpu"):
        tr.normal_(x, x.to("meta"))
    with refused(ValueError, "count"):
        tr.binomial(2**53 + 1, 0.5)
    with refused(TypeError, "rand takes no keyword lambd"):
        tr.rand(3, lambd=1)
    assert (x == 1).all()


def test_overlap_is_judged_exactly():
    base = torch.ones(24)
    grid = base.view(4, 6)
    for x, out in [
        (base[:8], base[1:9]),
        (grid[:, :4], grid[:, :4].T),
        (grid[:, :4], grid[:, 2:]),
        (base[:8], base[:16:2]),
        (base[:1].expand(8), base[:8]),
        (torch.ones(3, 3), base.as_strided((3, 3), (2, 1))),
    ]:
        with refused(ValueError, "overlaps") as g:
            tr.dropout(x, out=out, generator=g)
    with refused(ValueError, "overlaps"):
        tr.normal_(base, base[0])
    assert (base == 1).all()
    for x, out in [
        (base[::2], base[1::2]),
        (grid[:, :3], grid[:, 3:]),
        (base[0:12:2], base[1:24:4]),
        (torch.ones(3, 2), base.as_strided((3, 2), (2, 3))),
    ]:
        expected = tr.dropout(x, key=KEY)
        assert_same(tr.dropout(x, out=out, key=KEY), expected)


@pytest.mark.parametrize("dtype", FLOATING)
def test_bounds_with_no_value_between_them(dtype):
    eps = torch.finfo(dtype).eps
    assert (tr.uniform(1, 1 + eps, 99, dtype=dtype) == 1).all()
    if dtype is not torch.float64:
        with refused(ValueError, f"leave a {dtype} value between it and high"):
            tr.uniform(1 + eps / 4, 1 + eps, 3, dtype=dtype)


def test_bad_keys_and_states():
    g = tr.Generator(1)
    for error, call in [
        (ValueError, lambda: tr.key(2**64)),
        (ValueError, lambda: tr.key(-(2**63) - 1)),
        (ValueError, lambda: tr.key([1, 2], [1, 2, 3])),
        (TypeError, lambda: tr.key(1.0)),
        (TypeError, lambda: tr.key("1")),
        (TypeError, lambda: tr.key(torch.ones(1))),
        (ValueError, lambda: tr.split(KEY, -1)),
        (TypeError, lambda: tr.fold_in(KEY, 0.5)),
        (ValueError, lambda: tr.fold_in(tr.split(KEY, 2), torch.arange(3))),
        (TypeError, lambda: tr.Generator([1, 2])),
        (TypeError, lambda: tr.draw_key(1)),
        (TypeError, lambda: g.set_state(torch.get_rng_state())),
        (ValueError, lambda: g.set_state(tr.split(KEY))),
        (ValueError, lambda: g.set_offset(2**64)),
        (ValueError, lambda: g.reserve(-1)),
        (ValueError, lambda: g.split(-1)),
    ]:
        with refused(error, r"torchrand\."):
            call()
    assert_same(g.get_state(), tr.key(1))


@each(DRAWS)
def test_capture_refuses_a_source_on_the_cpu(draw, monkeypatch):
    monkeypatch.setattr(cuda, "is_capturing", lambda device: True)
    with refused(RuntimeError, r"CUDA graph.*generator\.to\('cuda'\)") as g:
        draw((2,), device="meta", generator=g)
    with refused(RuntimeError, r"CUDA graph.*key\.cuda\(\)"):
        draw((2,), device="meta", key=KEY)


BOTH_WAYS = pytest.mark.parametrize("way", [contextlib.nullcontext, torch.profiler.profile])


@BOTH_WAYS
@pytest.mark.parametrize("left", [0, 72])
def test_a_storage_that_was_freed_or_shrunk(way, left):
    def view(dtype=torch.float32, *shape):
        flat = torch.ones(16 + math.prod(shape or [24]), dtype=dtype)
        part = flat[16:].view(shape or (4, 6))
        flat.untyped_storage().resize_(left)
        return part

    x, key, ops = torch.ones(4, 6), view(torch.int64, 2), torch.ops.torchrand
    for call in [
        lambda **s: tr.normal_(view(), **s),
        lambda **s: tr.randn(4, 6, out=view(), **s),
        lambda **s: tr.normal(view(), 1, **s),
        lambda **s: tr.dropout(view(), **s),
        lambda **s: tr.dropout(x, out=view(), **s),
        lambda **s: tr.stochastic_add_(x, view(), **s),
        lambda **s: tr.init.orthogonal_(view(), **s),
        lambda **s: tr.categorical(view(), **s),
        lambda **s: tr.gumbel_softmax(view(), **s),
        lambda **s: tr.dirichlet(view(), **s),
        lambda **s: tr.shuffle(view(), **s),
        lambda **s: tr.random_crop(view(), 2, **s),
        lambda **s: tr.randperm(24, out=view(torch.int64, 24), **s),
        lambda **_: tr.randn(3, key=key),
        lambda **s: tr.randn(key, **s),
        lambda **s: torch.vmap(partial(tr.shuffle, **s), randomness="different")(view()),
        lambda **_: tr.split(key),
        lambda **_: ops.normal_(view(), KEY, 0.0, 1.0),
        lambda **_: ops.dropout(view(), KEY, 0.5),
    ]:
        with way(), refused(RuntimeError, "storage") as g:
            call(generator=g)


@BOTH_WAYS
@pytest.mark.parametrize("named", [False, True])
def test_a_result_too_large_to_allocate_is_refused_before_anything_moves(way, named):
    x, huge = torch.ones(4, 6), 2**44
    column, row = torch.ones(1, 1).expand(2**22, 1), torch.ones(1).expand(2**22)
    for call in [
        partial(tr.normal, column, row),  # which would take hours to check
        partial(tr.dropout_add, column, row),
        partial(tr.randn, huge),
        partial(tr.randn, huge, out=torch.empty(0)),
        partial(tr.randperm, huge),
        partial(tr.dropout, x[0, 0].expand(huge)),
        partial(tr.dirichlet, x[0], huge),
        partial(tr.multinomial, x, huge, True),
        partial(tr.categorical, x, huge),
        lambda generator: (generator or tr.Generator(0)).split(huge),
        partial(tr.choice, x, huge),
        partial(tr.choice, row.expand(2, 2**22), 2**22),
        partial(tr.shuffle, column.expand(2**22, 2**22)),
        partial(tr.random_crop, column.expand(2**22, 2**22), 2**21),
        partial(tr.gumbel_softmax, column.expand(2**22, 2**22)),
    ]:
        with way(), refused(RuntimeError, "allocate") as g:
            call(generator=g if named else None)


def test_parameters_that_no_result_uses_are_not_scanned():
    column, row = torch.ones(1, 1).expand(2**22, 1), torch.ones(1).expand(2**22)
    assert tr.normal(column, row, device="meta").shape == (2**22, 2**22)
    assert tr.normal(column, row, (0, 2**22, 2**22)).numel() == 0


def test_a_generator_with_no_values_is_named():
    with pytest.raises(ValueError, match="meta key"):
        tr.randn(3, generator=tr.Generator(1, device="meta"))


@BOTH_WAYS
def test_what_autograd_forbids_moves_no_generator(way):
    leaf = torch.ones(8, requires_grad=True)
    with torch.no_grad():
        unseen = (hidden := torch.ones(8))[2:]
    with torch.inference_mode():
        frozen, empty = torch.ones(4), torch.ones(0)
    piece = (leaf * 1).chunk(2)[0]
    for match, call in [
        ("multiple views", partial(tr.dropout, piece, inplace=True)),
        ("multiple views", partial(tr.dropout, torch.ones(4), out=piece)),
        ("multiple views", partial(tr.normal_, piece)),
        ("multiple views", partial(tr.stochastic_add_, piece, 1.0)),
        ("without grad", partial(tr.normal_, unseen, leaf[2:])),
        ("leaf", partial(tr.randperm, 8, out=leaf)),
        ("inference", partial(tr.normal_, frozen)),
        ("inference", partial(tr.dropout, frozen, inplace=True)),
        ("inference", partial(tr.dropout, leaf, out=empty)),
        ("inference", partial(tr.rand, 3, out=empty)),
    ]:
        with way(), refused(RuntimeError, match) as g:
            call(generator=g)
    assert all((tensor.detach() == 1).all() for tensor in (leaf, hidden, frozen, piece))


@each(PERTURBATIONS)
def test_python_and_the_kernels_refuse_the_same_perturbations(draw):
    def is_valid(*numbers, **options):
        try:
            getattr(tr, draw.name)(*[x] * draw.inputs, *numbers, **options)
        except ValueError:
            return False
        return True

    edges = [0.0, 0.5, 1.0, 1 + 1e-9, 2.0, -1e-9, -0.5, -2.0, 1e39, math.inf, -math.inf, math.nan]
    for _ in range(200):
        first, *rest = [edges[i] for i in torch.randint(len(edges), (4,))]
        options = {k: v if k == "training" else rest.pop() for k, v in draw.options}
        verdicts = []
        for x in (torch.ones(3), torch.ones(3, device="meta")):  # noqa: B007
            verdicts.append(is_valid(first, **options))
        assert verdicts[0] == verdicts[1], (first, options)


@pytest.mark.parametrize(
    "write",
    [
        tr.normal_,
        lambda x, **given: tr.rand(3, out=x, **given),
        lambda x, **given: tr.randperm(3, out=x, **given),
        lambda x, **given: tr.dropout(x, inplace=True, **given),
        lambda x, **given: tr.dropout(torch.ones(3), out=x, **given),
        lambda x, **given: tr.stochastic_add_(x, 1.0, **given),
        lambda x, **given: tr.init.sparse_(x[None], 0.5, **given),
    ],
)
def test_a_write_to_a_zero_tensor_moves_nothing(write):
    g = tr.Generator(0)
    with pytest.raises(RuntimeError, match="zero tensor"):
        write(torch._efficientzerotensor(3), generator=g)
    assert g.get_offset() == 0
