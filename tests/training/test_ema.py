"""The moving average, against torch's lerp. ranks.py has shards."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import KEY, allocations, assert_same
from torch.testing import assert_close
from update_cases import copy_of, joined, mixed_tensors

import torchrand as tr

FLOATING = torch.bfloat16, torch.float16, torch.float32, torch.float64


def follow(ema, steps):
    for step in steps:
        for i, param in enumerate(ema.params):
            param.detach().copy_(tr.randn(param.shape, key=tr.key(step, 2**30 * i)))
        ema.update()
    return joined(ema.averages)


def test_an_update_is_as_documented(device):
    params = mixed_tensors(device, FLOATING)
    ema = tr.optim.EMA(params, 0.75, seed=-3)
    for step in 1, 2:
        before = [x.clone() for x in ema.averages]
        follow(ema, [step])
        root = tr.key(int(tr.fold_in(tr.key(-3, 0x6A09E667F3BCC908), step)[0]))
        for i, (was, param, found) in enumerate(zip(before, params, ema.averages, strict=True)):
            wide = torch.promote_types(was.dtype, torch.float32)
            expected = was.to(wide) + (param.to(wide) - was.to(wide)) / 4
            if was.itemsize == 2:
                expected = tr.stochastic_round(expected, was.dtype, key=tr.fold_in(root, i))
            assert_same(found, expected)


@pytest.mark.parametrize("dtype", FLOATING)
def test_a_slow_average_moves(dtype):
    weight = torch.ones(20_000, dtype=dtype)
    ema = tr.optim.EMA([weight], 0.9999)
    weight += 0.5
    for _ in range(500):
        ema.update()
    assert ema.averages[0].double().mean() - 1 == pytest.approx(0.5 * (1 - 0.9999**500), rel=0.02)


@pytest.mark.parametrize("dtype", FLOATING)
def test_the_ends_are_exact_and_a_still_weight_stays(dtype):
    params = mixed_tensors(dtypes=[dtype])
    ema, first = tr.optim.EMA(params, 0.9), joined(params)
    for decay in None, 0.3:
        ema.update(decay)
    ema.decay = 1
    assert_same(follow(ema, [0]), first)
    ema.update(0)
    assert_same(joined(ema.averages), joined(params))


def test_no_coins_are_shared_and_a_record_shows_those_that_are():
    def new():
        (weight := torch.ones(99, dtype=torch.bfloat16)).grad = torch.ones(99).bfloat16()
        return [weight, torch.ones(3)]

    adamw, ema = tr.optim.AdamW(new()), tr.optim.EMA(new(), 0.9)
    sgd, weight = tr.optim.stochastic(torch.optim.SGD(new())), new()[0]
    with tr.record() as draws:
        for step in range(2):
            adamw.step(), ema.update(), sgd.step()
            tr.stochastic_add_(weight, 1e-3, key=tr.fold_in(tr.key(0), step))
    names = "optim.AdamW", "optim.EMA", "optim.stochastic", "stochastic_add_"
    assert [draw.function for draw in draws] == [*names] * 2 and draws.overlaps() == []
    with tr.record() as draws:
        adamw.step()
        tr.stochastic_add_(weight, 1e-3, key=tr.fold_in(tr.fold_in(tr.key(0), 0), 3))
    assert draws.overlaps() == [(0, 1)]


def test_applied_puts_the_weights_back_whatever_happens():
    model = torch.nn.Linear(3, 4).bfloat16()
    ema = tr.optim.EMA(model.parameters(), 0.5)
    averages, own = follow(ema, [0]), joined(model.parameters())
    with pytest.raises(KeyError), ema.applied():
        assert_same(joined(model.parameters()), averages)
        assert_same(joined(ema.state_dict()["averages"]), averages)
        for call in ema.update, ema.applied().__enter__, lambda: ema.load_state_dict({}):
            with pytest.raises(RuntimeError, match="inside applied"):
                call()
        raise KeyError
    assert_same(joined(model.parameters()), own)
    assert not any(x.requires_grad for x in ema.averages)


def test_autocast_keeps_no_copy_of_the_other_weights():
    model, x = torch.nn.Linear(3, 4), torch.ones(3)
    ema = tr.optim.EMA(model.parameters(), 0.5)
    follow(ema, [0])
    with torch.autocast("cpu"):
        before = model(x)
        with ema.applied():
            inside = model(x)
        assert torch.equal(model(x), before) and not torch.equal(inside, before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_resume_equals_the_unbroken_run(tmp_path):
    def new(decay=0.9, seed=4):
        return tr.optim.EMA([x for x in mixed_tensors() if x.numel()], decay, seed=seed)

    follow(ema := new(), range(3))
    torch.save(ema.state_dict(), stored := io.BytesIO())
    dcp.save({"ema": ema}, checkpoint_id=tmp_path)
    others = new(0.1, 0), new(0.1, 0), copy.deepcopy(ema), pickle.loads(pickle.dumps(ema))
    others[0].load_state_dict(torch.load(io.BytesIO(stored.getvalue())))
    dcp.load({"ema": others[1]}, checkpoint_id=tmp_path)
    expected = follow(ema, range(3, 6))
    for other in others:
        assert_same(follow(other, range(3, 6)), expected)
    assert not torch.equal(follow(new(seed=5), range(6)), expected)


def test_compiled_watched_and_with_no_temporary():
    def run(wrap):
        ema = tr.optim.EMA(params := [*map(copy_of, mixed_tensors())], 0.9)
        tr.add_noise_(params, 1.0, key=KEY, rounding="nearest")
        wrap(ema.update)()
        return joined(ema.averages)

    def watched(update):
        def call():
            with torch.profiler.profile():
                update()

        return call

    for wrap in watched, lambda f: torch.compile(lambda: f(), backend="aot_eager"):
        assert_close(run(wrap), run(lambda f: f), rtol=0, atol=0)
    ema = tr.optim.EMA([torch.ones(2**20, dtype=torch.bfloat16)], 0.9)
    assert sum(allocations(ema.update)) < 10_000


ONE = torch.ones(3)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        *((lambda x=x: tr.optim.EMA([ONE], x), "decay") for x in (-0.1, 1.1, torch.nan, "a")),
        (lambda: tr.optim.EMA([ONE], 0.9).update(2), "decay"),
        (lambda: tr.optim.EMA([], 0.9), "empty"),
        (lambda: tr.optim.EMA({"a": ONE}, 0.9), "sequence"),
        (lambda: tr.optim.EMA([ONE, ONE], 0.9), "twice"),
        (lambda: tr.optim.EMA([ONE.long()], 0.9), r"params\[0\]"),
        (lambda: tr.optim.EMA([ONE], 0.9, seed=0.5), "seed"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises((TypeError, ValueError), match=f"optim.EMA: .*{words}"):
        call()


@pytest.mark.parametrize("other", [ONE.bfloat16(), torch.ones(4)], ids=["dtype", "shape"])
def test_what_no_longer_matches_changes_nothing(other):
    ema = tr.optim.EMA([torch.zeros(2), param := torch.nn.Parameter(ONE.clone())], 0.9)
    for averages in [torch.ones(2), other], [torch.ones(2)]:
        with pytest.raises(ValueError, match=r"averages\[1\]"):
            ema.load_state_dict(ema.state_dict() | {"averages": averages, "step": 5})
    ema.params[0] += 1
    param.data = other
    for call in ema.update, ema.applied().__enter__:
        with pytest.raises(ValueError, match=r"optim\.EMA: .*\[1\] must match"):
            call()
    assert not ema.averages[0].any() and ema.step == 0
