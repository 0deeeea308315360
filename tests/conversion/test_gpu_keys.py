"""The default key of a draw on a GPU under `enable`.

Without a GPU, the CPU is taken for one, with a stand-in for its generator. That reaches Python's
path, and test_entry_for_gpu.py the entry's.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import GpuGenerator, assert_same, drop_in, enabled, with_gradient
from torch.nn.parallel import parallel_apply
from torch.utils.checkpoint import checkpoint

import torchrand as tr
from torchrand._kernels import cuda
from torchrand._kernels.native import entry
from torchrand._sources import gpu_keys
from torchrand._torch import compiler

pytestmark = pytest.mark.filterwarnings("error:torchrand")
X = torch.ones(2000)


@pytest.fixture
def generator(monkeypatch):
    generator = GpuGenerator(0)
    monkeypatch.setattr(compiler, "GPU", "cpu")
    monkeypatch.setattr(cuda, "index_of", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    monkeypatch.setattr(gpu_keys, "_first_seeds", {})
    with torch._inductor.config.patch(fx_graph_cache=False):  # which cannot see those changes
        yield generator


def in_python(function, *args):
    """The entry knows a CPU tensor for what it is, so it is made to decline."""
    entry.set_recording(True)
    try:
        return function(*args)
    finally:
        entry.set_recording(False)


def key_at(offset, seed=0):
    return tr.fold_in(tr.key(seed), offset)


def native_dropout(x):
    return torch.native_dropout(x, 0.5, True)[0]


def test_the_key_is_the_hash_of_the_seed_and_offset_and_the_cpus_generator_stays(generator):
    generator.seed, generator.offset, state = 2**63 + 5, 40, torch.get_rng_state()
    with drop_in():
        for offset, dropout in (40, F.dropout), (44, tr.dropout), (48, native_dropout):
            assert_same(in_python(dropout, X), tr.dropout(X, key=key_at(offset, 2**63 + 5)))
    assert generator.offset == 52 and torch.equal(torch.get_rng_state(), state)


def test_threads_never_share_a_key(generator):
    with drop_in(), ThreadPoolExecutor(4) as pool:
        drawn = list(pool.map(lambda _: int(in_python(tr.randint, 2**62, ())), range(400)))
    expected = tr.randint(2**62, (400,), key=key_at(torch.arange(400) * 4))
    assert sorted(drawn) == sorted(expected.tolist())


@pytest.mark.parametrize(("randomness", "offsets"), [("different", [0, 4]), ("same", [0, 0])])
def test_vmap(generator, randomness, offsets):
    with drop_in():
        rows = torch.func.vmap(F.dropout, randomness=randomness)(X.expand(2, -1))
    assert_same(rows, tr.dropout(X.expand(2, -1), key=key_at(offsets)))


def layers(x, region=lambda function, x: function(x)):
    return F.dropout(region(lambda x: F.dropout(x) * tr.dropout(x), F.dropout(x)))


@pytest.mark.parametrize("budget", [1, 0.01])
def test_compiled_code_equals_eager_and_backward_takes_no_key(generator, budget):
    def steps(function):
        generator.offset = 0
        return [in_python(with_gradient, function, X) for _ in range(2)], generator.offset

    recomputing = partial(layers, region=partial(checkpoint, use_reentrant=False))
    state = torch.get_rng_state()
    with drop_in(), torch._functorch.config.patch(activation_memory_budget=budget):
        torch.testing.assert_close(steps(torch.compile(recomputing, fullgraph=True)), steps(layers))
    assert generator.offset == 32 and torch.equal(torch.get_rng_state(), state)


def test_a_memory_budget_of_zero_is_stocks_or_refused(generator):
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    with drop_in(), torch._functorch.config.patch(activation_memory_budget=0):
        with pytest.warns(UserWarning, match="memory budget of 0"):
            compiled(lambda x: F.dropout(x))(X)
        with pytest.raises(Exception, match="memory budget of 0"):
            compiled(lambda x: tr.dropout(x))(X)


def test_under_capture_the_offset_is_left_alone(generator, monkeypatch):
    monkeypatch.setattr(cuda, "is_capturing", lambda _: not torch.compiler.is_compiling())
    with drop_in():
        for function in (tr.dropout, torch.compile(tr.dropout, backend="aot_eager")):
            assert not torch.equal(in_python(function, X), in_python(function, X))
    assert generator.offset == 0


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("seed", [1, 2**50])
def test_plain_enable_warns_once_of_a_seed_that_it_ignores(generator, seed, compiled):
    with enabled():
        dropout = torch.compile(F.dropout, backend="aot_eager") if compiled else F.dropout
        generator.seed = 2**45  # as entropy leaves it in a program that seeds nothing
        in_python(dropout, X)
        generator.seed = 0
        in_python(dropout, X)
        generator.seed = seed
        with pytest.warns(UserWarning, match="torch.cuda.manual_seed.*drop_in=True"):
            in_python(dropout, X)
        in_python(dropout, X)
    assert generator.offset == 0


@pytest.fixture
def replicas(monkeypatch):
    """Runs a function in the threads of DataParallel, with no GPU."""
    nothing = torch.enable_grad
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: nothing())
    monkeypatch.setattr(torch.accelerator, "device_index", lambda _: nothing())
    return lambda function: parallel_apply([function] * 2, [X] * 2, devices=[0, 1])


def test_plain_enable_warns_once_in_a_replica_of_data_parallel(generator, replicas):
    dropout = partial(in_python, F.dropout)
    with drop_in():
        replicas(dropout)
    with enabled():
        thread = threading.Thread(target=dropout, args=(X,))
        thread.start(), thread.join()
        with pytest.warns(UserWarning, match="DataParallel.*drop_in=True"):
            replicas(dropout)
        replicas(dropout)


@pytest.mark.cuda
def test_on_a_gpu():
    x, state = X.cuda(), torch.get_rng_state()
    with drop_in():
        torch.cuda.manual_seed(7)
        for offset, dropout in (0, F.dropout), (4, tr.dropout):
            assert_same(dropout(x), tr.dropout(X, key=key_at(offset, 7)))
        x.requires_grad_()
        y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)
        assert_same(torch.autograd.grad(y.sum(), x)[0], 2 * y)
    assert torch.equal(torch.get_rng_state(), state)
