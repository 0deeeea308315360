"""Under drop_in, a GPU's own generator gives its keys. tests/conversion has these on a stand-in."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, drop_in
from torch.utils.checkpoint import checkpoint

import torchrand as tr

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:torchrand")]


@pytest.fixture(autouse=True)
def converted():
    with drop_in():
        yield


def draw():
    return torch.rand(999, device="cuda")


def test_the_gpus_seed_and_offset_give_the_key():
    on_cpu = torch.get_rng_state()
    torch.cuda.manual_seed(7)
    for offset in (0, 4):
        assert_same(draw(), tr.rand(999, key=tr.fold_in(tr.key(7), offset)))
    assert torch.cuda.default_generators[torch.cuda.current_device()].get_offset() == 8
    assert_same(torch.get_rng_state(), on_cpu)


def test_fork_rng_puts_the_stream_back():
    with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
        inside = draw()
    assert_same(draw(), inside)
    assert not torch.equal(draw(), inside)


@pytest.mark.parametrize("reentrant", [False, True])
def test_stocks_checkpoint_recomputes_the_mask(reentrant):
    x = torch.ones(9999, device="cuda", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=reentrant)
    draw()
    y.sum().backward()
    assert_same(x.grad, 2 * y)


def test_each_replay_of_a_graph_is_new_and_follows_the_seed():
    x = torch.ones(9999, device="cuda", requires_grad=True)

    def step():
        y = F.dropout(x)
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
