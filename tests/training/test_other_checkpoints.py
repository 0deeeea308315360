"""Any checkpoint that restores torch's generator gives the plain run's values and gradients."""

import contextlib
import gc
import itertools
import random
import threading
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import KEY, assert_alike, assert_same, both, enabled, everything, with_gradient
from other_checkpoints import SMALL, Forgetful, Restoring, Reversible
from torch import nn

import torchrand as tr
from torchrand._sources import regions, replay

pytestmark = pytest.mark.filterwarnings("error:torchrand")
X = tr.uniform(0.5, 1.5, (4, 6, 8), key=KEY, dtype=torch.float64)
block = partial(tr.per_sample, KEY, [3, 1, 4, 15])


def allowing(generator):
    """Inside `per_sample`, a generator may be named only in `stock`."""
    return contextlib.nullcontext() if generator is None else tr.stock()


class Layer(nn.Module):
    """It has draws of one size, of stock's and of torchrand's, and any from a generator."""

    def __init__(self, generator=None, around=contextlib.nullcontext):
        super().__init__()
        self.generator, self.around = generator, around

    def forward(self, x):
        x = F.dropout(x, 0.2) * x + torch.rand_like(x)
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.2)
        with self.around(self.generator):
            return tr.dropout(x, 0.2, generator=self.generator).sin() * x.tanh()


def patched():
    tr.patch(layer := Layer(), tr.Generator(1))
    return layer


# Each makes a context for the forward, and a layer.
nothing = contextlib.nullcontext
SETTINGS = {
    "nothing": lambda: (nothing(), Layer()),
    "a Generator": lambda: (nothing(), Layer(tr.Generator(1))),
    "a torch.Generator": lambda: (tr.override(), Layer(torch.Generator().manual_seed(1))),
    "a list": lambda: (nothing(), Layer(tr.Generator(1).split(4))),
    "per_sample": lambda: (block(), Layer()),
    "per_sample and a Generator": lambda: (block(), Layer(tr.Generator(1), allowing)),
    "override": lambda: (tr.override(), Layer()),
    "override with a Generator": lambda: (tr.override(tr.Generator(1)), Layer()),
    "patch": lambda: (nothing(), patched()),
    "stock in per_sample": lambda: (both(block, tr.stock), Layer()),
    "enable, and then disable": lambda: (enabled(), Layer()),
    "everything, and then disable": lambda: (everything(), Layer()),
}
each_setting = pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)


def two_steps(setting, model, seed=0):
    """The results and gradients, and what torch's generator gives next."""

    def forward(x):
        with context:
            return model(layer, layer(x)) * layer(x)

    torch.manual_seed(seed)
    steps, (_, layer) = [], setting()
    for _ in range(2):
        context, _ = setting()
        steps.append(with_gradient(forward, X))
    return steps, torch.rand(700)


def assert_as_plain(setting, checkpoint, times=1):
    def plain(layer, x):
        for _ in range(times):
            x = layer(x)
        return x

    (actual, after), (expected, following) = (two_steps(setting, f) for f in (checkpoint, plain))
    for pair in zip(actual, expected, strict=True):
        assert_alike(*pair)
    assert_same(after, following)


def deepspeed(name):
    checkpointing = pytest.importorskip("deepspeed").checkpointing
    return lambda layer, x: getattr(checkpointing, name)(layer, x)


def fairscale():
    wrap = pytest.importorskip("fairscale.nn.checkpoint").checkpoint_wrapper
    return lambda layer, x: wrap(nn.Sequential(layer))(x)


REAL = {
    "DeepSpeed": partial(deepspeed, "checkpoint"),
    "DeepSpeed, not reentrant": partial(deepspeed, "non_reentrant_checkpoint"),
    "fairscale": fairscale,
}


@each_setting
@pytest.mark.parametrize("name", SMALL)
def test_small_checkpoints(setting, name):
    assert_as_plain(setting, SMALL[name])


@pytest.mark.xdist_group("libraries")
@each_setting
@pytest.mark.parametrize("name", REAL)
def test_other_libraries(setting, name):
    assert_as_plain(setting, REAL[name]())


@each_setting
def test_a_backward_that_recomputes_in_another_order(setting):
    assert_as_plain(setting, Reversible.apply, times=3)


@pytest.mark.parametrize("name", ["per_sample and a Generator", "override with a Generator"])
@pytest.mark.parametrize(("outer", "inner"), [*itertools.product([*SMALL, "reversible"], SMALL)])
def test_nested(name, outer, inner):
    def checkpoint(layer, x):
        around = SMALL.get(outer, Reversible.apply)
        return around(lambda x: layer(SMALL[inner](layer, layer(x))), x)

    assert_as_plain(SETTINGS[name], checkpoint, times=3 if outer in SMALL else 9)


@pytest.mark.parametrize("name", ["a Generator", "per_sample", "override with a Generator"])
@pytest.mark.parametrize("times", [1, 3])
def test_around_compiled_code(name, times):
    def checkpoint(layer, x):
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        return (Restoring if times == 1 else Reversible).apply(compiled, x)

    torch.compiler.reset()
    assert_as_plain(SETTINGS[name], checkpoint, times)


def test_at_a_graph_break_of_compiled_code():
    def checkpoint(layer, x):
        return torch.compile(lambda x: Restoring.apply(layer, x * 1), backend="aot_eager")(x)

    torch.compiler.reset()
    assert_as_plain(SETTINGS["per_sample and a Generator"], checkpoint)


def revtorch(layer, **options):
    library = pytest.importorskip("revtorch")
    blocks = [library.ReversibleBlock(layer, layer, 2, **options) for _ in range(2)]
    return library.ReversibleSequence(nn.ModuleList(blocks))


@each_setting
@pytest.mark.parametrize("backward_inside", [False, True])
def test_reversible_layers_that_seed_torch(setting, backward_inside, monkeypatch):
    def plain(x):
        for each in sequence.reversible_blocks:
            first, second = x.chunk(2, 2)
            each._init_seed("f")
            first = first + layer(second)
            each._init_seed("g")
            x = torch.cat([first, second + layer(first)], 2)
        return x

    def forward(function, x):
        random.seed(0)
        return function(x)

    context, layer = setting()
    sequence = revtorch(layer, fix_random_seed=True)
    if backward_inside:
        with context:
            actual = with_gradient(partial(forward, sequence), X)
    else:
        actual = with_gradient(both(lambda: context, nothing)(partial(forward, sequence)), X)
    context, layer = setting()
    monkeypatch.setattr("torchrand._sources.stray_draws.Watch.check", lambda *_: None)
    with context:
        assert_alike(actual, with_gradient(partial(forward, plain), X))


DRAWING = {name: each for name, each in SETTINGS.items() if name != "nothing"}


@pytest.mark.parametrize("setting", DRAWING.values(), ids=DRAWING)
@pytest.mark.parametrize("checkpoint", [Forgetful.apply, lambda layer, x: revtorch(layer)(x)])
def test_a_backward_that_restores_nothing_is_refused(setting, checkpoint):
    with pytest.raises(RuntimeError, match="torch's generator is not as it was"):
        two_steps(setting, checkpoint)


def test_so_is_one_that_recomputes_compiled_code():
    def checkpoint(layer, x):
        return Forgetful.apply(torch.compile(layer, backend="aot_eager"), x)

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="torch's generator is not as it was"):
        two_steps(SETTINGS["per_sample"], checkpoint)


def test_so_is_one_that_recomputes_with_torch_func():
    class WithVjp(Restoring):
        @staticmethod
        def backward(ctx, grad):
            return None, *torch.func.vjp(ctx.function, ctx.saved_tensors[0])[1](grad)

    with pytest.raises(RuntimeError, match="torch's generator is not as it was"):
        two_steps(lambda: (nothing(), tr.nn.Dropout(generator=tr.Generator(1))), WithVjp.apply)


def cached(function, x):
    """As GradCache: forward has no gradients, and a hook runs it again."""

    def again(grad):
        with torch.random.fork_rng(), torch.enable_grad():
            torch.set_rng_state(state)
            function(x).backward(grad, retain_graph=True)

    state = torch.get_rng_state()
    with torch.no_grad():
        y = function(x)
    y.requires_grad_().register_hook(again)
    return y


@pytest.mark.parametrize(
    "name", ["a Generator", "per_sample", "override", "override with a Generator", "patch"]
)
def test_a_recomputation_that_is_detached_from_its_forward_is_refused(name):
    context, layer = SETTINGS[name]()
    with context:
        y = cached(layer, X.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="recomputing a forward apart from it"):
        y.sum().backward()


def test_under_enable_or_from_a_generator_that_it_seeds_it_is_right():
    def seeding(x):
        return layer(tr.dropout(x, generator=g.manual_seed(1)))

    g, layer, results = tr.Generator(), Layer(), []
    with enabled():
        for function in partial(cached, seeding), seeding:
            torch.manual_seed(0)
            results.append(with_gradient(function, X))
    assert_alike(*results)


@pytest.mark.xdist_group("libraries")
def test_a_pipeline_whose_forward_is_in_another_thread():
    def run(layer):
        pipe = pytest.importorskip("fairscale.nn").Pipe
        model = pipe(nn.Sequential(layer), balance=[1], devices=["cpu"], chunks=4)
        with tr.override():
            y = model(x := torch.ones(4, 99, requires_grad=True))
        y.sum().backward()
        return x.grad, y

    assert_same(*run(nn.Dropout()))
    with pytest.raises(RuntimeError, match="cannot replay a Generator"):
        run(tr.nn.Dropout(generator=tr.Generator(0)))


@pytest.mark.parametrize("wrap", [lambda f: f, partial(torch.compile, backend="aot_eager")])
def test_stock_under_enable_is_recomputed_as_stock(wrap):
    def setting():
        return tr.stock(), wrap(lambda x: F.dropout(x) * x)

    with enabled():
        assert_as_plain(setting, Restoring.apply)


def test_enable_between_the_passes_is_refused():
    with enabled():
        tr.disable()
        y = Restoring.apply(F.dropout, X.clone().requires_grad_())
        tr.enable()
        with pytest.raises(RuntimeError, match=r"ran before torchrand\.enable"):
            y.sum().backward()


def test_parts_with_one_seed_are_refused():
    def seeded(layer, x):
        torch.manual_seed(1)
        return layer(x)

    with pytest.raises(RuntimeError, match="a seed of its own"):
        two_steps(SETTINGS["a Generator"], lambda f, x: Reversible.apply(partial(seeded, f), x))


@pytest.mark.parametrize("kind", [tr.Generator, torch.Generator])
@pytest.mark.parametrize("restores_torchs", [False, True])
def test_a_function_may_put_its_generator_back_by_itself(kind, restores_torchs):
    class ByHand(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, x):
            ctx.layer, ctx.x, ctx.torchs = layer, x, torch.get_rng_state()
            ctx.state = layer.generator.get_state()
            return layer(x)

        @staticmethod
        def backward(ctx, grad):
            x, generator = ctx.x.detach().requires_grad_(), ctx.layer.generator
            with torch.random.fork_rng(), torch.enable_grad():
                if restores_torchs:
                    torch.set_rng_state(ctx.torchs)
                present = generator.get_state()
                generator.set_state(ctx.state)
                y = ctx.layer(x)
                generator.set_state(present)
            return None, *torch.autograd.grad(y, x, grad)

    def setting():
        return nothing(), tr.nn.Dropout(generator=kind().manual_seed(1))

    assert_as_plain(setting, ByHand.apply)


class Noisy(torch.autograd.Function):
    """It adds noise in forward, and its gradient is noise of the given shape."""

    @staticmethod
    def forward(ctx, x, shape, generator):
        ctx.shape, ctx.generator = shape, generator
        with allowing(generator):
            return x + tr.rand_like(x, generator=generator)

    @staticmethod
    def backward(ctx, grad):
        noise = tr.rand(ctx.shape, dtype=grad.dtype, generator=ctx.generator)
        return noise.expand_as(grad), None, None


@each_setting
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("shape", [X.shape, X.shape[1:]])
def test_a_backwards_own_noise_is_fresh(setting, create_graph, shape):
    (context, layer), x = setting(), torch.zeros_like(X, requires_grad=True)
    with context:
        y = Noisy.apply(x, shape, layer.generator if shape == X.shape else None)
    options = {"retain_graph": True, "create_graph": create_graph}
    drawn = [y, *[torch.autograd.grad(y.sum(), x, **options)[0] for _ in range(2)]]
    assert not any((a == b).any() for a, b in itertools.combinations(drawn, 2))


def test_noise_in_a_gradient_hook_is_fresh_under_a_checkpoint():
    def body(x):
        x = tr.dropout(x, generator=g) + 1
        if x.requires_grad:
            x.register_hook(lambda grad: tr.rand_like(grad, generator=g))
        return x * 1

    for checkpoint in SMALL["reentrant"], Restoring.apply:
        g = tr.Generator(1)
        with_gradient(partial(checkpoint, body), X)
        assert g.get_offset() == 2 * X.numel()


@pytest.mark.parametrize("name", ["a Generator", "per_sample"])
def test_torchs_generator_ends_with_the_bytes_that_it_had(name):
    (context, layer), state = SETTINGS[name](), torch.get_rng_state()
    with context:
        y = Reversible.apply(tr.nn.Dropout(generator=layer.generator), X.clone().requires_grad_())
    assert layer.generator is not None or torch.equal(torch.get_rng_state(), state)
    y.sum().backward()
    assert_same(torch.get_rng_state(), state)


def test_a_record_sees_no_ticket():
    def run(checkpoint):
        with tr.record() as draws:
            two_steps(SETTINGS["a Generator"], checkpoint)
        return draws

    assert run(Restoring.apply).first_difference(run(lambda layer, x: layer(x))) is None


@pytest.mark.parametrize("name", SMALL)
def test_nothing_outlives_the_graph(name):
    gc.disable()
    try:
        generator, x = tr.Generator(1), X.clone().requires_grad_()
        with block():
            y = SMALL[name](Layer(generator, allowing), x * 1)
        node = weakref.ref(y.grad_fn if name in ("function", "reentrant") else generator)
        del generator, y
        assert node() is None
    finally:
        gc.enable()


def test_hooks_that_stay_open_hold_a_bounded_record(monkeypatch):
    monkeypatch.setattr(regions, "_MOST_UNDER_HOOKS", 5)
    drop = tr.nn.Dropout(generator=tr.Generator(1))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
        for _ in range(20):
            with_gradient(lambda x: drop(x) * x, X)
        assert sum(map(len, replay._thread.regions[0].taken.values())) == 5
    with pytest.raises(RuntimeError, match="more than 5 draws"):
        with_gradient(partial(SMALL["hooks"], nn.Sequential(*[drop] * 6, nn.Tanh())), X)


def test_two_threads_that_restore_torchs_generator_at_once_are_refused():
    def body(x):
        x = drop(x)
        if torch.is_grad_enabled():
            other = partial(Restoring.apply, tr.nn.Dropout(generator=tr.Generator(2)), X)
            (thread := threading.Thread(target=other)).start(), thread.join()
        return drop(drop(x))

    drop = tr.nn.Dropout(generator=tr.Generator(1))
    with pytest.raises(RuntimeError, match="two threads"):
        with_gradient(partial(Restoring.apply, body), X)


def test_a_subclass_of_torchs_checkpoint_keeps_its_own_passes():
    class Doubling(torch.utils.checkpoint.CheckpointFunction):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    tr.Generator(0)
    assert_same(Doubling.apply(X), 2 * X)
