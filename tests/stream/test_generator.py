"""Generators, and the default source."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import assert_same
from table import DRAWS, each

import torchrand as tr


@each(DRAWS)
def test_a_draw_is_its_reserved_key(draw, device):
    generator, twin = tr.Generator(5, 3), tr.Generator(5, 3)
    for shape in [(3, 7), (), (0,), (16,)]:
        expected = draw(shape, key=twin.reserve(torch.Size(shape).numel()))
        assert_same(draw(shape, device=device, generator=generator), expected)
    assert generator.get_offset() == 3 + 24 + 8 + 0 + 16


@each(DRAWS)
def test_the_default_follows_torchs_seed(draw, device):
    torch.manual_seed(1)
    first, second = draw((99,), device=device), draw((99,), device=device)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    with torch.random.fork_rng():
        assert_same(draw((99,), device=device), first)
    assert_same(draw((99,), device=device), first)
    own = partial(torch.Generator(device).manual_seed, 1)
    assert_same(draw((99,), key=tr.draw_key(own())), first)
    assert_same(draw((99,), device=device, generator=own()), first)
    torch.manual_seed(1)
    assert_same(tr.draw_key(), tr.draw_key(torch.Generator().manual_seed(1)))


@each(DRAWS)
def test_torchs_state_is_untouched_by_other_sources(draw):
    state = torch.get_rng_state()
    for source in (
        {"key": tr.key(1)},
        {"generator": tr.Generator()},
        {"generator": torch.Generator()},
    ):
        draw((9,), **source)
    assert_same(torch.get_rng_state(), state)


@each(DRAWS)
def test_a_list_gives_each_row_its_own_generator(draw):
    def generators():
        return [tr.Generator(1), torch.Generator().manual_seed(2), tr.Generator(3, 5)]

    used = generators()
    assert_same(
        draw((3, 10), generator=used), torch.stack([draw((10,), generator=g) for g in generators()])
    )
    assert (used[0].get_offset(), used[2].get_offset()) == (16, 21)


def test_a_generator_advances_for_the_whole_draw():
    g, x = tr.Generator(0), torch.ones(4, 5, 6)
    for step, call in [
        (120, lambda: tr.dropout(x, 0.0, generator=g)),
        (120, lambda: tr.dropout(x, 1.0, generator=g)),
        (0, lambda: tr.dropout(x, training=False, generator=g)),
        (8, lambda: tr.dropout(x, mask_shape=(5, 1), generator=g)),
        (24, lambda: tr.dropout1d(x, generator=g)),
        (1000, lambda: tr.randn(2, 2, generator=g, window=tr.Window((10, 100), (3, 4)))),
        (8, lambda: g.split(3)),
        (8, lambda: tr.draw_key(g)),
        (0, lambda: g.fold_in(3)),
    ]:
        before = g.get_offset()
        call()
        assert g.get_offset() - before == step


def test_state():
    g = tr.Generator(-1, 2**64 - 8)
    assert (g.initial_seed(), g.get_offset(), g.device) == (
        2**64 - 1,
        2**64 - 8,
        torch.device("cpu"),
    )
    state = g.get_state()
    assert_same(g.reserve(9), state)
    assert g.get_offset() == 8
    assert_same(g.set_state(state.view(torch.uint64)).get_state(), tr.key(-1, -8))
    g.reserve(1)
    assert_same(state, tr.key(-1, -8))
    assert g.manual_seed(4).set_offset(2**63).get_state().tolist() == [4, -(2**63)]
    assert g.seed() == g.initial_seed() != 4 and g.get_offset() == 0
    assert tr.Generator().initial_seed() != tr.Generator().initial_seed()
    assert g.to("cpu") is g


def test_children():
    g = tr.Generator(9)
    assert_same(g.fold_in(4).get_state(), tr.fold_in(tr.key(9), 4))
    assert_same(torch.stack([child.get_state() for child in g.split(3)]), tr.split(tr.key(9), 3))


def test_a_drawn_key_does_not_overlap_later_draws():
    g = tr.Generator(9)
    drawn = tr.bits(1000, key=tr.draw_key(g))
    assert not torch.isin(drawn, tr.bits(1000, generator=g)).any()
    assert tr.draw_key()[1] % 8 == 0


def through_torch_save(generator):
    torch.save(generator, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g)), through_torch_save]
)
def test_a_copy_continues_on_its_own(clone):
    g = tr.Generator(2**63 + 1, 40)
    twin = clone(g)
    assert_same(tr.rand(9, generator=twin), tr.rand(9, generator=g))


def test_threads_never_share_positions():
    g = tr.Generator(0)
    with ThreadPoolExecutor(8) as pool:
        offsets = list(pool.map(lambda _: int(g.reserve(8)[1]), range(4000)))
    assert sorted(offsets) == list(range(0, 32000, 8))


def test_inference_mode_leaves_it_usable():
    with torch.inference_mode():
        g = tr.Generator(1)
        tr.rand(8, generator=g)
    tr.dropout(torch.ones(8, requires_grad=True), generator=g).sum().backward()
    assert g.get_offset() == 16


def test_a_generator_stored_on_a_missing_gpu_opens_on_the_cpu():
    g = tr.Generator(0)
    g.__setstate__({"format": 1, "seed": 5, "offset": 8, "device": "cuda:99"})
    assert_same(g.get_state(), tr.key(5, 8))


def test_threads_that_draw_never_share_positions():
    g = tr.Generator(0)

    def draw(i):  # by the entry and by Python, which must not undo each other's steps
        return tr.bits(8, generator=g) if i % 3 else tr.bits(8, key=g.reserve(8))

    with ThreadPoolExecutor(8) as pool:
        drawn = torch.cat(list(pool.map(draw, range(3000))))
    assert_same(drawn.sort().values, tr.bits(24000, key=tr.key(0)).sort().values)


def test_a_state_dict_resumes_the_stream(tmp_path):
    g = tr.Generator(2**64 - 3, 40)
    state = g.state_dict()
    torch.save(state, tmp_path / "state.pt")
    dcp.save({"generator": g}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    expected = tr.rand(9, generator=g)
    for load in [
        lambda twin: twin.load_state_dict(state),
        lambda twin: twin.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True)),
        lambda twin: dcp.load({"generator": twin}, checkpoint_id=tmp_path / "dcp", no_dist=True),
    ]:
        load(twin := tr.Generator())
        assert_same(tr.rand(9, generator=twin), expected)
    for error, bad in [(ValueError, {}), (ValueError, {**state, "x": 1}), (TypeError, tr.key(1))]:
        with pytest.raises(error, match="load_state_dict"):
            g.load_state_dict(bad)
