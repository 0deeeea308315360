"""A GPU's own generator gives its default keys. test_default_key.py has these on stand-ins."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_same, enabled, everything
from torch.utils.checkpoint import checkpoint

import torchrand as tr

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:torchrand")]


@pytest.fixture(autouse=True, params=[contextlib.nullcontext, enabled, everything])
def dropout(request):
    with request.param():
        yield tr.nn.Dropout() if request.param is contextlib.nullcontext else torch.nn.Dropout()


def draw():
    return tr.rand(999, device="cuda")


def test_the_key_is_stocks_draw_on_that_gpu(dropout):
    x, on_cpu, twin = torch.ones(999), torch.get_rng_state(), torch.Generator("cuda").manual_seed(7)
    torch.cuda.manual_seed(7)
    for layer in dropout, torch.compile(dropout, backend="aot_eager"):
        key = torch.randint(-(2**63), 2**63 - 1, (2,), device="cuda", generator=twin) & -8
        assert_same(layer(x.cuda()), tr.dropout(x, key=key.cpu()))
    assert_same(torch.cuda.get_rng_state(), twin.get_state())
    assert_same(torch.get_rng_state(), on_cpu)


def test_a_recurrent_layer_after_a_dropout_keeps_cudnns_state(dropout):
    lstm, x = torch.nn.LSTM(8, 8, 2, dropout=0.5).cuda(), torch.ones(3, 2, 8, device="cuda")
    lstm(dropout(x))
    torch.cuda.set_sync_debug_mode("error")  # building that state again would wait for its seed
    try:
        assert lstm(dropout(x))[0].shape == x.shape
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Checkpointed(torch.nn.Sequential):
    def forward(self, x):
        return checkpoint(lambda x: self[0](x) * x, x, use_reentrant=False)


def test_data_parallel_with_checkpoints(dropout):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.ones(8, 9999, device="cuda", requires_grad=True)
    y = torch.nn.DataParallel(Checkpointed(dropout))(x)
    y.sum().backward()
    assert_same(x.grad, 2 * y)


def test_a_record_tells_stocks_draws_apart_by_the_gpus_generator():
    def run(seed):
        torch.cuda.manual_seed(seed)
        with tr.record() as draws, tr.stock():
            torch.rand(9, device="cuda")
        return draws

    assert run(1).first_difference(run(1)) is None and run(1).first_difference(run(2)) == 0


def test_fork_rng_puts_the_stream_back():
    with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
        inside = draw()
    assert_same(draw(), inside)
    assert not torch.equal(draw(), inside)


@pytest.mark.parametrize("reentrant", [False, True])
def test_stocks_checkpoint_recomputes_the_mask(dropout, reentrant):
    x = torch.ones(9999, device="cuda", requires_grad=True)
    y = checkpoint(lambda x: dropout(x) * x, x, use_reentrant=reentrant)
    draw()
    y.sum().backward()
    assert_same(x.grad, 2 * y)


def test_each_replay_of_a_graph_is_new_and_follows_the_seed(dropout):
    x = torch.ones(9999, device="cuda", requires_grad=True)

    def step():
        y = dropout(x)
        return y, torch.autograd.grad(y.sum(), x)[0]

    def replay():
        graph.replay()
        assert_same(grad, y)
        return y.detach().clone()

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y, grad = step()
    torch.cuda.manual_seed(1)
    first, second = replay(), replay()
    torch.cuda.manual_seed(1)
    assert not torch.equal(first, second) and torch.equal(replay(), first)


def test_two_threads_on_one_gpu_share_no_key():
    def firsts(count):
        return [tuple(draw()[:4].tolist()) for _ in range(count)]

    torch.cuda.manual_seed(1)
    with ThreadPoolExecutor(2) as pool:
        together = [each for part in pool.map(firsts, [300, 300]) for each in part]
    torch.cuda.manual_seed(1)
    assert sorted(together) == sorted(firsts(600)) and len(set(together)) == 600
