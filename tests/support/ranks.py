"""What each process of test_distributed.py runs: `ranks.py FOLDER SCENARIO...`."""

import contextlib
import copy
import itertools
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distribution_table import FILLS
from helpers import KEY, allocations, assert_same, enabled, everything
from stock_programs import assert_stocks, seeded
from table import DRAWS, PERTURBATIONS
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import torchrand as tr

FOLDER = Path(sys.argv[1])


def layouts():
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    yield from ((line, [p]) for p in (Shard(0), Shard(1), Replicate()))
    for placements in ([Shard(0), Shard(1)], [Replicate(), Shard(1)], [Shard(0), Shard(0)]):
        yield grid, placements


def silently(function):
    with CommDebugMode() as mode:
        result = function()
    assert mode.get_total_counts() == 0
    return result


def draws():
    for mesh, placements in layouts():
        for shape in [(8, 12), (5, 7), (1, 3)]:  # even, uneven, and with empty shards
            for draw in DRAWS:
                expected = draw(shape, draw.dtypes[0], key=tr.key(3))
                x, g = (
                    distribute_tensor(torch.zeros_like(expected), mesh, placements),
                    tr.Generator(3),
                )
                assert silently(lambda d=draw, x=x, g=g: d.over(x, generator=g)) is x
                assert_same(x.full_tensor(), expected)
                assert g.get_offset() == -(-expected.numel() // 8) * 8
            whole, keys = torch.zeros(shape), tr.split(KEY, shape[0])
            x = distribute_tensor(whole, mesh, placements)
            for function in [
                tr.randn_like,
                partial(tr.rand_like, key=keys),
                lambda x, keys=keys: tr.drop_path(x + 1, key=keys),
                lambda x: tr.dropout(x + 1, mask_shape=x.shape[1:]),
                lambda x: tr.normal(x + 1, torch.arange(float(x.shape[1]))),
                tr.init.kaiming_normal_,
                lambda x: tr.init.sparse_(x, 0.3),
                tr.init.orthogonal_,
            ]:
                torch.manual_seed(1)
                actual = function(x)
                torch.manual_seed(1)
                assert actual.placements == x.placements
                assert_same(actual.full_tensor(), function(whole))
    mesh, placements = next(layouts())
    x = distribute_tensor(torch.zeros(400, 100), mesh, placements)
    assert silently(lambda: allocations(lambda: tr.dropout(x))) == [400 * 100]


def seeds_by_rank():
    """Where ranks must hold the same random values, those are the first rank's."""
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    whole = torch.ones(8, 12)
    compiled = torch.compile(tr.dropout, fullgraph=True, backend="aot_eager")
    for mesh, placements, function in [
        *[(line, [Replicate()], f) for f in (tr.dropout, tr.randn_like, tr.normal_, compiled)],
        (grid, [Replicate(), Replicate()], tr.init.kaiming_normal_),
        (line, [Shard(1)], tr.drop_path),
        (line, [Shard(0)], partial(tr.dropout, mask_shape=(12,))),
        (grid, [Shard(0), Shard(1)], tr.init.orthogonal_),
    ]:
        x = distribute_tensor(whole.clone(), mesh, placements)
        torch.manual_seed(1 + dist.get_rank())
        actual = function(x)
        torch.manual_seed(1)
        assert_same(actual.full_tensor(), function(whole.clone()))
    x = distribute_tensor(whole, grid, [Replicate(), Shard(0)])
    for converted in everything, tr.override:
        torch.manual_seed(dist.get_rank())
        with converted():
            own = nn.functional.dropout(x).full_tensor()
        dist.broadcast(first := own.clone(), 0)
        assert_same(own, first)


def gathered_copies():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    fully_shard(model[0]), fully_shard(model)
    with torch.no_grad():
        model(torch.ones(8))
    for tensors in model.parameters(), [x.data for x in model[1].parameters()]:
        with pytest.raises(ValueError, match="reshard"):
            tr.add_noise_(tensors, 1.0, key=KEY)
    model.reshard()
    before = [x.full_tensor() for x in model.parameters()]
    versions = [x._version for x in model.parameters()]
    tr.add_noise_(model.parameters(), 1.0, key=KEY), tr.add_noise_(before, 1.0, key=KEY)
    for x, expected, version in zip(model.parameters(), before, versions, strict=True):
        assert_same(x.full_tensor(), expected)
        assert x._version > version


def gradients():
    functions = [lambda x, _, e=e: e.on(x, key=KEY) for e in PERTURBATIONS]
    functions += [
        lambda x, row: tr.dropout(x * 2, inplace=True, key=KEY),
        lambda x, row: tr.dropout_add(x, row, key=KEY),
        lambda x, row: tr.normal(x, row, key=KEY),
        lambda x, row: tr.normal_(x * 2, row, key=KEY),
    ]
    whole = [tr.rand(5, 7, key=tr.key(1)), tr.rand(7, key=tr.key(2))]
    for mesh, placements in layouts():
        for function in functions:
            plain = [x.clone().requires_grad_() for x in whole]
            kinds = placements, [Replicate()] * mesh.ndim
            spread = [
                distribute_tensor(x, mesh, p)
                for x, p in zip(copy.deepcopy(plain), kinds, strict=True)
            ]
            function(*plain).square().sum().backward()
            function(*spread).full_tensor().square().sum().backward()
            for x, y in zip(spread, plain, strict=True):
                torch.testing.assert_close(None if x.grad is None else x.grad.full_tensor(), y.grad)


def compiled():
    mesh, placements = next(layouts())
    whole, g = tr.rand(8, 7, key=KEY), tr.Generator(3)
    step = torch.compile(lambda x: tr.dropout(x, generator=g), fullgraph=True, backend="aot_eager")
    actual = step(distribute_tensor(whole, mesh, placements))
    assert_same(actual.full_tensor(), tr.dropout(whole, key=tr.key(3)))


def refusals():
    mesh, g = init_device_mesh("cpu", (4,)), tr.Generator(0)
    rows, columns = (distribute_tensor(torch.ones(8, 8), mesh, [Shard(d)]) for d in (0, 1))
    summed = DTensor.from_local(torch.ones(8, 8), mesh, [Partial()])
    for match, call in [
        ("placements", lambda: FILLS[0].over(summed, generator=g)),
        ("placements", lambda: tr.dropout(summed, generator=g)),
        ("residual", lambda: tr.dropout_add(rows, columns, generator=g)),
        ("window", lambda: tr.dropout(rows, generator=g, window=tr.Window((8, 8), (0, 0)))),
        ("DTensor", lambda: tr.normal_(torch.ones(8, 8), rows, generator=g)),
        ("DTensor", lambda: tr.normal(rows, torch.ones(8, requires_grad=True), generator=g)),
        ("full_tensor", lambda: tr.categorical(rows, generator=g)),
        ("full_tensor", lambda: tr.shuffle(rows, generator=g)),
    ]:
        with pytest.raises((TypeError, ValueError), match=match):
            call()
    assert g.get_offset() == 0


def initialised(mesh, generator, tensor_mesh=None):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(7, 12), nn.Linear(12, 5))
    if tensor_mesh is not None:
        parallelize_module(model[0], tensor_mesh, ColwiseParallel())
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    model.to_empty(device="cpu")
    with tr.override(generator):
        for layer in model:
            layer.reset_parameters()
    return model


def fsdp():
    expected = initialised(None, tr.Generator(1))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    for mesh, tensor_mesh in [
        (init_device_mesh("cpu", (4,)), None),
        (grid, None),
        (grid["data"], grid["tensor"]),
    ]:
        model = initialised(mesh, tr.Generator(1), tensor_mesh)
        for actual, weight in zip(model.parameters(), expected.parameters(), strict=True):
            assert_same(actual.full_tensor(), weight)


def converted():
    """Stock's own calls on DTensors, which under stock would repeat in every shard."""
    calls = [
        lambda x: x.normal_(),
        lambda x: nn.init.kaiming_uniform_(x),
        lambda x: nn.init.trunc_normal_(x, a=-9, b=9),
        torch.rand_like,
        torch.bernoulli,
        nn.Dropout(),
        nn.Dropout(inplace=True),
        nn.Dropout1d(),
    ]
    whole = torch.full((8, 12), 0.5)
    for context in everything, tr.override:
        for mesh, placements in layouts():
            with context():
                for call in calls:
                    x = distribute_tensor(whole.clone(), mesh, placements)
                    expected = seeded(partial(call, whole.clone()))
                    assert_same(seeded(partial(call, x)).full_tensor(), expected)
                made = partial(dist.tensor.randn, 5, 7, device_mesh=mesh, placements=placements)
                assert_same(seeded(made).full_tensor(), seeded(partial(tr.randn, 5, 7)))
    x = distribute_tensor(whole, mesh, placements).requires_grad_()
    with everything():
        for layer in nn.Dropout(), torch.compile(nn.Dropout(), backend="aot_eager", fullgraph=True):
            y = seeded(partial(layer, x))
            assert_same(y.full_tensor(), seeded(partial(tr.dropout, whole)))
            assert_same(torch.autograd.grad(y.sum(), x)[0].full_tensor(), y.full_tensor() * 2)
        with torch.inference_mode():
            assert_same(seeded(partial(nn.Dropout(), x)).full_tensor(), y.full_tensor())

    def dropouts():
        torch.compiler.reset()
        compiled = torch.compile(nn.Dropout(), backend="aot_eager", fullgraph=True)
        return [each(x).to_local() for each in (nn.Dropout(), nn.AlphaDropout(), compiled)]

    assert_stocks(enabled, [dropouts])


def steps(weight, generator, count):
    """Noisy training of a sharded weight, with no sum whose order could depend on the ranks."""
    for _ in range(count):
        grad = tr.dropout(weight.float() - 1, 0.2, generator=generator)
        tr.stochastic_add_(
            weight,
            tr.gaussian_noise(grad, 0.1, generator=generator),
            alpha=-0.01,
            generator=generator,
        )


def start(generator):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return tr.normal_(
        distribute_tensor(torch.empty(11, 6).bfloat16(), mesh, [Shard(0)]), generator=generator
    )


def save():
    weight = start(g := tr.Generator(2))
    steps(weight, g, 3)
    dcp.save({"weight": weight, "generator": g.get_state()}, checkpoint_id=FOLDER / "run")


def resume():
    state = {"weight": start(g := tr.Generator(99)), "generator": g.get_state()}
    dcp.load(state, checkpoint_id=FOLDER / "run")
    steps(state["weight"], g.set_state(state["generator"]), 3)
    expected = tr.randn(11, 6, dtype=torch.bfloat16, generator=g.manual_seed(2))
    steps(expected, g, 6)
    assert_same(state["weight"].full_tensor(), expected)


def ddp():
    def network(rank):
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Linear(4, 30), tr.nn.Dropout(generator=tr.Generator(1).fold_in(rank))
        )

    model, alone = (
        nn.parallel.DistributedDataParallel(network(dist.get_rank())),
        [network(r) for r in range(4)],
    )
    for _ in range(2):
        for each in (model, *alone):
            each(torch.ones(3, 4)).sum().backward()
    grads = torch.stack([each[0].bias.grad for each in alone])
    assert len(grads.unique(dim=0)) == 4
    torch.testing.assert_close(model.module[0].bias.grad, grads.mean(0))


def per_sample():
    """The first one, two and three ranks each train a model, and all end with the same weights."""
    data = tr.randn(6, 5, 8, dtype=torch.float64, key=tr.key(0))

    def trained(group):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, dtype=torch.float64)
        model = nn.parallel.DistributedDataParallel(layer, process_group=group)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        ids = torch.arange(len(data))[group.rank() :: group.size()]
        for step in range(3):
            with tr.per_sample(tr.fold_in(tr.key(1), step), ids):
                model(data[ids]).sin().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        return nn.utils.parameters_to_vector(model.parameters())

    groups = [dist.new_group(list(range(size))) for size in (1, 2, 3)]
    runs = [trained(group) for group in groups[dist.get_rank() :]]
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=1e-13)


def updates():
    _updates("adamw", partial(tr.optim.AdamW, seed=5))
    kinds = {"sgd": partial(torch.optim.SGD, momentum=0.9), "rmsprop": torch.optim.RMSprop}
    for (name, make), foreach in itertools.product(kinds.items(), (False, True)):
        plain = partial(make, lr=1e-3, foreach=foreach)
        _updates(f"{name}{foreach}", lambda params, f=plain: tr.optim.stochastic(f(params), seed=5))


class Normalised(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for x in self.param_groups[0]["params"]:
            x.sub_(x.grad * (x.norm() * 1e-3 / x.grad.norm()))


def sharded_averages():
    def run(model):
        ema = tr.optim.EMA(model.parameters(), 0.99)
        optimiser = tr.optim.stochastic(Normalised(model.parameters()))
        x, outputs = torch.ones(1, 9).bfloat16(), []
        for step in range(3):
            tr.add_noise_(ema.params, 1.0, key=tr.key(step), rounding="nearest")
            ema.update()
        with torch.no_grad():
            for context in contextlib.nullcontext, ema.applied, contextlib.nullcontext:
                with context():
                    outputs.append(model(x))
        model(x).sum().backward()
        optimiser.step()  # whose sums over the ranks must not be refused
        assert torch.equal(outputs[0], outputs[2]) and not torch.equal(*outputs[:2])
        return [*outputs, *[getattr(x, "full_tensor", x.detach)() for x in ema.averages]]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 8), nn.Linear(8, 4)).bfloat16()
    expected = run(copy.deepcopy(model))
    torch.testing.assert_close(run(fully_shard(model)), expected, rtol=0, atol=0)


def _updates(name, make):
    """The first one, two and three ranks each end with the bits of one device."""
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import DeviceMesh

    def start(mesh):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(9, 7), nn.Linear(7, 2)).bfloat16()
        model = model if mesh is None else fully_shard(model, mesh=mesh)
        return model, make(model.parameters())

    def train(model, optimiser, steps):
        for step in steps:
            for weight in model.parameters():
                weight.grad = tr.randn_like(weight, key=tr.key(step))
            optimiser.step()
            keys = tr.split(tr.key(step))
            tr.add_noise_(model.parameters(), [1e-3, -0.1], key=keys, rounding="stochastic")
        whole = [getattr(x, "full_tensor", x.detach)() for x in model.parameters()]
        return torch.cat([x.flatten() for x in whole])

    expected = train(*start(None), range(6))
    meshes = [DeviceMesh("cpu", list(range(size))) for size in (1, 2, 3, 4)]
    for mesh in meshes[dist.get_rank() : 3]:
        assert torch.equal(train(*start(mesh), range(6)), expected)

    saved, resumed = start(meshes[3]), start(None)
    train(*saved, range(3))
    dcp.save(dict(zip("mo", get_state_dict(*saved), strict=True)), checkpoint_id=FOLDER / name)
    state = dict(zip("mo", get_state_dict(*resumed), strict=True))
    dcp.load(state, checkpoint_id=FOLDER / name)
    set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert torch.equal(train(*resumed, range(3, 6)), expected)

    model, optimiser = start(None)
    replica = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(dist.get_rank())
    for _ in range(5):
        replica(torch.randn(3, 9).bfloat16()).square().sum().backward()
        optimiser.step()
    own = nn.utils.parameters_to_vector(model.parameters()).detach().float()
    dist.broadcast(first := own.clone(), 0)
    assert torch.equal(own, first)


def attention():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    q = tr.randn(2, 4, 5, 8, key=tr.key(0))
    sharded = distribute_tensor(q, mesh, [Shard(1)])
    actual, expected = (
        tr.scaled_dot_product_attention(x, x, x, None, 0.3, key=tr.key(1)) for x in (sharded, q)
    )
    torch.testing.assert_close(actual.full_tensor(), expected)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in sys.argv[2:]:
        globals()[name]()
        dist.barrier()
        (FOLDER / f"{name}-{dist.get_rank()}").touch()
    dist.destroy_process_group()
