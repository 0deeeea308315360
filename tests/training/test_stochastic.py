"""optim.stochastic, against the same optimisers in float32. ranks.py has ranks."""

import copy
import io
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import KEY, assert_same
from torch import optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from update_cases import joined

import torchrand as tr
from torchrand.optim import stochastic


def of_timm(name, *args, **kwargs):
    return getattr(pytest.importorskip("timm.optim"), name)(*args, **kwargs)


class Unusual(optim.Optimizer):
    """Each of its ways to write would lose a small update."""

    def __init__(self, params, write):
        super().__init__(params, {"lr": 1e-4})
        self.write = write

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            self.write(param, param.grad * -1e-4)


def eye(x):
    return torch.eye(len(x), dtype=x.dtype, device=x.device)


WRITES = {
    "a copy of a sum": lambda p, u: p.copy_(p + u),
    "a copy from float32": lambda p, u: p.copy_(p.float() + u),
    "a cast": lambda p, u: setattr(p, "data", (p.double() + u).to(p.dtype)),
    "out": lambda p, u: torch.add(p, u, out=p),
    "a view of data": lambda p, u: p.data.T.sub_(u.T, alpha=-1),
    "a product of matrices": lambda p, u: p.addmm_(eye(p), u),
    "a new product": lambda p, u: p.copy_(torch.addmm(p.data, eye(p), u)),
    "a power of a number": lambda p, u: p.mul_(torch._foreach_pow(2.0, [u * 0])[0]).add_(u),
    "a broadcast": lambda p, u: p.add_(u.mean(0)),
    "rows": lambda p, u: p.index_add_(0, torch.arange(len(p), device=p.device), u),
    "a tensor's weight": lambda p, u: p.lerp_(p + 1e3 * u, torch.full_like(p, 1e-3)),
    "a list from float32": lambda p, u: torch._foreach_copy_([p], [p.float() + u]),
    "a list of scalars": lambda p, u: torch._foreach_addcmul_([p], [u], [p.sign().abs()], [1.0]),
    "a new list": lambda p, u: p.copy_(torch._foreach_sub([p], [-u])[0]),
}
BOTH_FORMS = {
    "SGD": partial(optim.SGD, lr=1e-5, momentum=0.9, weight_decay=0.01),
    "Nesterov": partial(optim.SGD, lr=1e-5, momentum=0.9, nesterov=True),
    "Adafactor": partial(optim.Adafactor, lr=1e-4),
    "RMSprop": partial(optim.RMSprop, lr=5e-5),
    "AdamW": partial(optim.AdamW, lr=1e-4),
    "NAdam": partial(optim.NAdam, lr=1e-4),
    "Adagrad": partial(optim.Adagrad, lr=5e-4),
    "Lion": partial(of_timm, "Lion", lr=1e-4, weight_decay=0.1),
}
KINDS = {
    **{
        f"{name}, {form=}": partial(make, foreach=form)
        for name, make in BOTH_FORMS.items()
        for form in (False, True)
    },
    "Muon": partial(optim.Muon, lr=5e-4),
    "LAMB": partial(of_timm, "Lamb", lr=1e-4),
    **{name: partial(Unusual, write=write) for name, write in WRITES.items()},
}


def new_weights(dtype=torch.bfloat16, device="cpu"):
    starts = [tr.uniform(0.6, 2, shape, key=KEY).bfloat16() for shape in ((48, 64), (64, 24))]
    return [x.to(device, dtype).requires_grad_() for x in starts]


def train(optimiser, steps):
    """Each weight is pulled towards 0, by a noisy gradient."""
    weights = [x for group in optimiser.param_groups for x in group["params"]]
    for step in steps:
        for x in weights:
            x.grad = (x.detach() + tr.randn(x.shape, key=tr.key(step), device=x.device) / 4).to(x)
        optimiser.step()
    return joined(weights)


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_it_keeps_the_progress_of_float32(make, device):
    start = joined(new_weights())
    exact = train(make(new_weights(torch.float32, device)), range(120)) - start
    ours = train(stochastic(make(new_weights(device=device))), range(120)) - start
    assert 0.97 < ours @ exact / (exact @ exact) < 1.03
    assert (train(make(new_weights(device=device)), range(20)) - start) @ exact < exact @ exact / 20


@pytest.mark.parametrize("name", ["SGD, form=True", "RMSprop, form=False", "Adafactor, form=True"])
def test_other_dtypes_take_the_ordinary_step(name):
    def run(wrap):
        weights = [x for dtype in (torch.float32, torch.float64) for x in new_weights(dtype)]
        train(wrap(KINDS[name]([*new_weights(), *weights])), range(3))
        return joined(weights)

    assert_same(run(stochastic), run(lambda optimiser: optimiser))
    train(stochastic(optim.AdamW(new_weights(torch.float32), fused=True)), [0])


def test_adafactor_with_small_gradients():
    def moved(optimiser):
        for x in (weights := optimiser.param_groups[0]["params"]):
            x.grad = x.detach() * 1e-3
        [optimiser.step() for _ in range(40)]
        return (joined(new_weights()) - joined(weights)).mean().item()

    exact = moved(optim.Adafactor(new_weights(torch.float32), 2e-4))
    assert moved(stochastic(optim.Adafactor(new_weights(), 2e-4))) == pytest.approx(exact, rel=0.03)


def test_a_wrapper_and_groups_that_are_made_again():
    accelerate = pytest.importorskip("accelerate")
    expected = train(stochastic(optim.SGD(new_weights())), range(4))
    try:
        accelerator = accelerate.Accelerator(cpu=True)
        train(optimiser := stochastic(accelerator.prepare(optim.SGD(new_weights()))), range(2))
        optimiser.add_param_group({"params": optimiser.param_groups.pop()["params"]})
        assert_same(train(optimiser, range(2, 4)), expected)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_state_is_right_on_average_and_stays_bfloat16():
    optimiser = stochastic(optim.RMSprop(weights := new_weights(), lr=0, alpha=0.999))
    for size in [30.0] + [0.0] * 300:
        weights[0].grad = torch.full_like(weights[0], size)
        optimiser.step()
    square = optimiser.state[weights[0]]["square_avg"]
    assert square.dtype is torch.bfloat16
    assert square.double().mean() == pytest.approx(0.9 * 0.999**300, rel=0.003)


@pytest.mark.parametrize("name", ["SGD, form=False", "SGD, form=True", "RMSprop, form=False"])
def test_its_extra_memory(name):
    def peak(wrap):
        weights = [torch.ones(2**16, dtype=torch.bfloat16) for _ in range(16)]
        train(optimiser := wrap(KINDS[name](weights)), [0])
        with torch.profiler.profile(profile_memory=True) as profile:
            optimiser.step()
        events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
        sizes = [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]
        return int(torch.tensor([0, *sizes]).cumsum(0).max())

    assert 0 < peak(stochastic) <= peak(lambda optimiser: optimiser) + 4 * 4 * 2**16


@pytest.mark.parametrize("is_first", [False, True])
def test_schedulers_hooks_and_closures(is_first):
    calls, (weight, _) = [], new_weights()
    optimiser = plain = optim.SGD([weight], lr=1e-3)
    schedule = partial(optim.lr_scheduler.StepLR, optimiser, 1, 0.5)
    scheduler = schedule() if is_first else None
    optimiser.register_step_pre_hook(lambda *_: calls.append(weight.detach() * 1.001))
    assert stochastic(optimiser) is plain and type(plain).__name__ == "SGD"
    optimiser.register_step_post_hook(lambda *_: calls.append(None))
    optimiser.load_state_dict(optimiser.state_dict())
    scheduler, start = scheduler or schedule(), weight.detach().clone()

    def closure():
        calls.append(weight.detach() * 1.001)
        optimiser.zero_grad()
        (loss := weight.float().sum()).backward()
        return loss

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert optimiser.step(closure) == start.float().sum()
        scheduler.step()
        optimiser.step(closure=closure)
    assert len(calls) == 6 and all(torch.equal(x, start) for x in calls[:2])
    assert (start - weight).double().mean().item() == pytest.approx(1.5e-3, rel=0.1)


def test_the_coins_follow_only_the_seed():
    def run(seed, wrap=lambda step: step):
        optimiser = stochastic(KINDS["RMSprop, form=True"](new_weights()), seed=seed)
        optimiser.step = wrap(optimiser.step)
        return train(optimiser, range(3))

    state, expected = torch.get_rng_state(), run(1)
    assert torch.equal(state, torch.get_rng_state()) and not torch.equal(run(2), expected)
    assert_same(run(1, partial(torch.compile, backend="aot_eager")), expected)
    with tr.override(tr.Generator(0)):
        assert_same(run(1), expected)


def test_a_closures_model_is_still_compiled():
    graphs, (weight, _) = [], new_weights()
    model = torch.compile(torch.sum, backend=lambda graph, _: graphs.append(graph) or graph)
    stochastic(optim.SGD([weight])).step(lambda: model(weight).backward())
    assert len(graphs) == 1


def test_an_optimiser_that_compiles_its_own_step():
    write = torch.compile(WRITES["a copy of a sum"], backend="aot_eager", fullgraph=True)
    train(Unusual(new_weights(), write), [0])
    runs = [stochastic(Unusual(new_weights(), x)) for x in (write, WRITES["a copy of a sum"])]
    assert_same(*[train(each, range(3)) for each in runs])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "name", ["no state", "SGD, form=True", "Adafactor, form=False", "Muon", "NAdam, form=True"]
)
def test_a_resume_equals_the_unbroken_run(name, tmp_path):
    def new(seed=0, wrap=stochastic):
        model = torch.nn.ParameterList(new_weights())
        optimiser = KINDS.get(name, optim.SGD)(model.parameters())
        return model, wrap(optimiser, seed=seed)

    expected, (model, optimiser) = train(new(5)[1], range(6)), new(5)
    train(optimiser, range(3))
    optimiser.zero_grad()
    dcp.save(dict(zip("mo", get_state_dict(model, optimiser), strict=True)), checkpoint_id=tmp_path)
    torch.save([model.state_dict(), optimiser.state_dict()], stored := io.BytesIO())
    first, second, plain = new(), new(), new(wrap=lambda x, seed: x)
    for pair in first, plain:
        for each, state in zip(pair, torch.load(io.BytesIO(stored.getvalue())), strict=True):
            each.load_state_dict(state)
    state = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    pickled = pickle.dumps(optimiser)
    assert b"torchrand.optim._" not in pickled
    copies = copy.deepcopy(optimiser), pickle.loads(pickled)
    # A plain optimiser's loader has already rounded NAdam's float32 state.
    wrapped_later = [] if "NAdam" in name else [stochastic(plain[1])]
    for each in first[1], second[1], *wrapped_later, *copies, optimiser:
        assert_same(train(each, range(3, 6)), expected)


def test_a_plain_state_loads_and_keeps_the_seed():
    train(plain := KINDS["SGD, form=False"](new_weights()), range(2))
    optimiser = stochastic(KINDS["SGD, form=False"](new_weights()), seed=9)
    optimiser.load_state_dict(plain.state_dict())
    assert optimiser.param_groups[0]["stochastic_seed"] == 9 and len(train(optimiser, [0])) > 0


@torch.library.custom_op("stochastic_tests::step", mutates_args=["weight"])
def own_kernel(weight: torch.Tensor, update: torch.Tensor) -> None:
    weight.add_(update)


def test_what_cannot_be_served_is_refused_before_any_write():
    weights, start = new_weights(), joined(new_weights())
    for optimiser, words in (
        (optim.AdamW(weights, fused=True), "fused"),
        (optim.SGD(weights, differentiable=True), "differentiable"),
        (type("FusedLion", (optim.SGD,), {})(weights), "FusedLion"),
        (type("SAM", (optim.SGD,), {"second_step": None})(weights), "outside its step"),
        (tr.optim.AdamW(weights), "already"),
        (stochastic(optim.SGD(weights)), "already"),
        (weights, "Optimizer"),
    ):
        with pytest.raises((TypeError, ValueError), match=f"optim.stochastic: .*{words}"):
            stochastic(optimiser)
    with pytest.raises(ValueError, match="own kernel"):
        train(stochastic(Unusual(weights, own_kernel)), [0])
    optimiser = stochastic(optim.SGD(weights[:1]))
    weights[0].grad = weights[0].grad.to_sparse()
    with pytest.raises(TypeError, match="dense"):
        optimiser.step()
    optimiser.add_param_group({"params": weights[1:], "fused": True})
    with pytest.raises(ValueError, match="fused"):
        train(optimiser, [0])
    assert_same(joined(weights), start)


def test_a_kernel_that_torch_cannot_see_is_found():
    def unseen(param, _):
        param.detach().view(torch.int16).numpy()[:] += 1

    with pytest.raises(RuntimeError, match="a kernel of its own"):
        train(stochastic(Unusual(new_weights(), unseen)), [0])
