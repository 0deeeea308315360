"""AdamW, against torch's in float64. ranks.py has ranks, and test_runs.py has trainers."""

import copy
import inspect
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import KEY, allocations, assert_same, interrupted_after_the_write
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.testing import assert_close
from update_cases import copy_of, joined, mixed_tensors

import torchrand as tr

MOMENTS = "exp_avg", "exp_avg_sq"


def train(optimiser, steps, gradient=lambda x, key: tr.randn(x.shape, key=key).bfloat16()):
    weights = [x for group in optimiser.param_groups for x in group["params"]]
    for step in steps:
        for x in weights:
            x.grad = gradient(x, tr.key(step)).to(x)
        optimiser.step()
    return joined(weights + [optimiser.state[x][name] for x in weights for name in MOMENTS])


def leaves(tensors):
    return [copy_of(x).requires_grad_() for x in tensors]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
@pytest.mark.parametrize("maximize", [False, True])
def test_wide_parameters_take_the_ordinary_step(dtype, tolerance, maximize, device):
    def run(kind):
        weights = leaves(mixed_tensors(device, [dtype]))
        groups = [{"params": weights[:4]}, {"params": weights[4:], "lr": 0.1, "betas": (0.0, 0.5)}]
        return train(kind(groups, weight_decay=0.1, eps=1e-3, maximize=maximize), range(5))

    assert_close(run(tr.optim.AdamW), run(torch.optim.AdamW), rtol=tolerance, atol=tolerance)


def test_a_bfloat16_step_is_the_float32_one_rounded_as_documented(device):
    tensors = mixed_tensors(device, [torch.bfloat16])
    narrow, wide = leaves(tensors), leaves(x.float() for x in tensors)
    ours, exact = (tr.optim.AdamW(weights, lr=0.01, seed=-7) for weights in (narrow, wide))
    train(ours, [0]), train(exact, [0])
    for place, (x, y) in enumerate(zip(narrow, wide, strict=True)):
        key = tr.fold_in(tr.fold_in(tr.key(-7), place), 1)
        pairs = (x, y), *[(ours.state[x][name], exact.state[y][name]) for name in MOMENTS]
        for number, (actual, unrounded) in zip((0, 2, 3), pairs, strict=True):
            own = key + torch.tensor([0, number << 60])
            assert_same(actual, tr.stochastic_round(unrounded.detach(), torch.bfloat16, key=own))


def test_tiny_updates_are_unbiased_and_the_second_moment_decays():
    def run(kind, dtype):
        optimiser = kind([torch.ones(20_000, dtype=dtype, requires_grad=True)], 1e-5, seed=0)
        train(optimiser, range(200), lambda x, _: torch.ones_like(x))
        before = train(optimiser, [], None).view(3, -1)
        return before, train(optimiser, range(800), lambda x, _: torch.full_like(x, 2**-6)).view(
            3, -1
        )

    def stock(*args, seed):
        return torch.optim.AdamW(*args)

    ours, exact = run(tr.optim.AdamW, torch.bfloat16), run(stock, torch.float64)
    for actual, expected in zip(ours, exact, strict=True):
        error = (actual.mean(1) - expected.mean(1)).abs()
        assert (error <= 5 * actual.std(1) / 20_000**0.5 + 1e-6).all()
    assert ours[1][0].mean() < 0.998 and ours[1][2].mean() < 0.5 * ours[0][2].mean()
    nearest = run(stock, torch.bfloat16)
    assert (nearest[1][0] == 1).all() and nearest[1][2, 0] > 0.99 * nearest[0][2, 0]


def test_a_resumed_run_equals_the_unbroken_one():
    def new(**settings):
        return tr.optim.AdamW(leaves(mixed_tensors()), **settings)

    first, stored = new(seed=3), io.BytesIO()
    train(first, range(3))
    torch.save((first.param_groups[0]["params"], first.state_dict()), stored)
    weights, state = torch.load(io.BytesIO(stored.getvalue()))
    resumed = tr.optim.AdamW(weights)
    resumed.load_state_dict(state)
    expected = train(new(seed=3), range(6))
    for optimiser in resumed, copy.deepcopy(first), pickle.loads(pickle.dumps(first)), first:
        assert_same(train(optimiser, range(3, 6)), expected)
    assert not torch.equal(train(new(seed=4), range(6)), expected)


@pytest.mark.parametrize("fused", [False, True])
def test_a_state_loads_in_either_direction(fused):
    weights, others = (leaves([tr.randn(99, key=KEY, dtype=torch.float64)]) for _ in range(2))
    stock, ours = torch.optim.AdamW(weights, 0.1, fused=fused), tr.optim.AdamW(weights, seed=9)
    train(stock, range(2)), ours.load_state_dict(stock.state_dict())
    train(ours, range(2, 4)), stock.load_state_dict(ours.state_dict())
    assert ours.param_groups[0]["seed"] == 9
    assert_close(train(stock, range(4, 6)), train(torch.optim.AdamW(others, 0.1), range(6)))
    with pytest.raises(ValueError, match="amsgrad"):
        ours.load_state_dict(torch.optim.AdamW(weights, amsgrad=True).state_dict())
    assert ours.param_groups[0]["lr"] == 0.1


def test_schedulers_closures_a_tensor_rate_and_missing_gradients():
    def run(kind):
        used, unused = leaves(torch.ones(2, 5, dtype=torch.float64))
        optimiser = kind([unused, used], torch.tensor(0.1, dtype=torch.float64))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.5, total_steps=9)

        def closure():
            optimiser.zero_grad()
            (loss := used.sin().sum()).backward()
            return loss

        losses = [(optimiser.step(closure), schedule.step())[0] for _ in range(8)]
        assert unused not in optimiser.state
        return joined([*losses, used, unused])

    assert_close(run(tr.optim.AdamW), run(torch.optim.AdamW))


def test_a_place_does_not_depend_on_which_others_have_gradients():
    def second(is_alone):
        weights = leaves(torch.ones(2, 999, dtype=torch.bfloat16))
        for x in weights[is_alone:]:
            x.grad = torch.ones_like(x)
        tr.optim.AdamW([{"params": weights[:1]}, {"params": weights[1:]}]).step()
        assert not torch.equal(*weights)
        return weights[1]

    assert_same(second(True), second(False))


def test_nan_and_infinity_spread_as_in_torchs(device):
    gradient = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, 1.0])

    def run(kind):
        optimiser = kind([torch.ones(5, dtype=torch.bfloat16, device=device, requires_grad=True)])
        return train(optimiser, range(2), lambda *_: gradient)

    assert_close(run(tr.optim.AdamW), run(torch.optim.AdamW), equal_nan=True, rtol=0.02, atol=0)


def test_no_temporary_a_float32_gradient_and_a_compiled_step():
    def run(wrap, dtype):
        weight = torch.ones(2**16, dtype=torch.bfloat16, requires_grad=True)
        weight.grad_dtype = dtype
        weight.grad = torch.full_like(weight, 0.5, dtype=dtype)
        optimiser = tr.optim.AdamW([weight])
        wrap(optimiser.step)()
        assert allocations(optimiser.step) == []
        return weight

    expected = run(lambda step: step, torch.bfloat16)
    assert_same(run(lambda step: torch.compile(step, backend="eager"), torch.float32), expected)


def test_the_operator():
    lists = [[torch.ones(9, dtype=torch.bfloat16)] for _ in range(4)]
    numbers = [0], 0, 0.1, 0.9, 0.99, 1e-8, 0.0
    torch.library.opcheck(torch.ops.torchrand.adamw_, (*lists, [torch.zeros(())], *numbers))


@pytest.mark.parametrize(
    "settings",
    [
        *({"lr": x} for x in (-1.0, float("nan"), torch.ones(2), "1")),
        *({"betas": x} for x in ((0.9, 1.0), (-0.1, 0.9), (0.9,), 0.9)),
        *({"eps": -1.0}, {"weight_decay": -1.0}, {"seed": 0.5}, {"maximize": "no"}),
    ],
    ids=str,
)
def test_bad_settings(settings):
    good, other = leaves(torch.ones(2, 3))
    refused = pytest.raises((TypeError, ValueError), match=r"torchrand\.optim\.AdamW")
    with refused:
        tr.optim.AdamW([good], **settings)
    optimiser = tr.optim.AdamW([{"params": [good]}, {"params": [other]}])
    with refused:
        optimiser.add_param_group({"params": leaves([good]), **settings})
    if str(settings) in ("{'lr': -1.0}", "{'weight_decay': -1.0}"):
        return  # a schedule may set these, as in torch
    optimiser.param_groups[1].update(settings)
    with refused:
        train(optimiser, [0])
    assert (good == 1).all() and not optimiser.state


@pytest.mark.parametrize(
    "bad", [torch.ones(3).half(), torch.ones(3).cfloat(), torch.eye(3).to_sparse()]
)
def test_bad_parameters(bad):
    with pytest.raises(TypeError, match=r"torchrand\.optim\.AdamW"):
        tr.optim.AdamW([bad.clone().requires_grad_()])


def test_a_sparse_gradient_is_refused_before_anything_is_written():
    good, other = leaves(torch.ones(2, 3))
    optimiser = tr.optim.AdamW([{"params": [good]}, {"params": [other]}])
    good.grad, other.grad = torch.ones(3), torch.ones(3).to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        optimiser.step()
    assert (good == 1).all() and not optimiser.state


def test_a_lazy_layer_and_a_first_moment_with_no_memory():
    layer = torch.nn.LazyLinear(1)
    optimiser = tr.optim.AdamW(layer.parameters(), betas=(0.0, 0.0))
    for size in 1e8, 1.0:
        optimiser.zero_grad()
        (layer(torch.ones(1)) * size).sum().backward()
        optimiser.step()
    assert optimiser.state[layer.bias]["exp_avg"] == 1


@pytest.mark.parametrize(
    "schedule",
    [
        lambda x: torch.optim.lr_scheduler.LinearLR(x, 1.0, end_factor=0, total_iters=10),
        lambda x: torch.optim.lr_scheduler.OneCycleLR(x, 0.1, 12, anneal_strategy="linear"),
        lambda x: torch.optim.lr_scheduler.LambdaLR(x, lambda step: 1 - step / 8),
    ],
)
def test_a_schedule_that_ends_below_zero(schedule):
    def run(kind):
        optimiser = kind(leaves([torch.ones(5, dtype=torch.float64)]))
        scheduler = schedule(optimiser)
        for step in range(12):
            train(optimiser, [step]), scheduler.step()
        optimiser.load_state_dict(optimiser.state_dict())
        return train(optimiser, [12])

    assert_close(run(tr.optim.AdamW), run(torch.optim.AdamW))


def test_the_count_and_the_coins_go_on_past_float32s_integers():
    weight = torch.ones(999, dtype=torch.bfloat16, requires_grad=True)
    optimiser = tr.optim.AdamW([weight], betas=(0.0, 0.0))
    train(optimiser, [0])
    optimiser.state[weight]["step"].fill_(2**24 - 2)
    seen = set()
    for step in range(6):
        weight.detach().fill_(1)
        seen.add(tuple(train(optimiser, [0]).tolist()))
        if step == 4:
            optimiser.load_state_dict(optimiser.state_dict())
    assert len(seen) == 6 and optimiser.state[weight]["step"].item() == 2**24 + 4


def test_an_interrupted_first_step_is_whole():
    ours, whole = (tr.optim.AdamW(leaves(mixed_tensors())) for _ in range(2))
    interrupted_after_the_write(lambda: train(ours, [0]))
    assert_same(train(ours, [1]), train(whole, [0, 1]))


def test_every_setting_of_torchs_is_taken_at_its_default(device):
    settings = inspect.signature(torch.optim.AdamW).parameters
    defaults = {name: each.default for name, each in settings.items() if name != "params"}
    ours, plain = (
        tr.optim.AdamW(leaves([torch.ones(9, device=device)]), **x) for x in (defaults, {})
    )
    train(ours, [0])
    for state in ours.state.values():  # as trainers do
        state["step"] = state["step"].to(device)
    assert_same(train(ours, [1]), train(plain, [0, 1]))
    for name in "amsgrad", "capturable", "differentiable":
        with pytest.raises(ValueError, match=name):
            tr.optim.AdamW(leaves([torch.ones(9)]), **{name: True})


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    ("saver", "seed"), [(torch.optim.AdamW, 9), (lambda x: tr.optim.AdamW(x, seed=-5), -5)]
)
def test_distributed_checkpoints_load_with_the_seed_that_they_have(saver, seed, flatten, tmp_path):
    model, options = torch.nn.Linear(3, 3), dcp_state.StateDictOptions()
    options.flatten_optimizer_state_dict = flatten
    saved, ours = saver(model.parameters()), tr.optim.AdamW(model.parameters(), lr=0.5, seed=9)
    expected = train(saved, range(2))
    model.zero_grad()
    state, loaded = (
        dcp_state.get_optimizer_state_dict(model, x, options=options) for x in (saved, ours)
    )
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    dcp_state.set_optimizer_state_dict(model, ours, loaded, options=options)
    assert_same(train(ours, []), expected)
    assert (ours.param_groups[0]["seed"], ours.param_groups[0]["lr"]) == (seed, 1e-3)


def test_a_state_of_format_1_keeps_its_seed():
    first, resumed = (tr.optim.AdamW(leaves([torch.ones(9)]), seed=seed) for seed in (3, 4))
    state = first.state_dict()
    state["param_groups"][0].update(seed=3, decoupled_weight_decay=True)
    resumed.load_state_dict(state)
    assert resumed.param_groups[0]["seed"] == 3 and b"_SeedKey" not in pickle.dumps(resumed)
    assert "seed: 3" in repr(resumed)
