"""A training step on a GPU, in each way that it can be compiled or captured."""

import pytest
import torch
from helpers import KEY, assert_same

import torchrand as tr

pytestmark = pytest.mark.cuda
SOURCES = {
    "default": dict,
    "CPU Generator": lambda: {"generator": tr.Generator(1)},
    "GPU Generator": lambda: {"generator": tr.Generator(1, device="cuda")},
    "GPU key": lambda: {"key": KEY.cuda()},
}
STEPS = 5  # past the warm-up and the recording of inductor's graphs


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


def layers(given):
    """Its arithmetic is exact, so fusing changes nothing."""
    return lambda x: tr.dropout(tr.dropout(x * 2, 0.5, **given) * 4, 0.5, **given)


def ones():
    return torch.ones(64, 257, device="cuda", requires_grad=True)


def stepping(function):
    x = ones()

    def step():
        y = function(x)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    return step


def reduce_overhead(function):
    return stepping(torch.compile(function, fullgraph=True, mode="reduce-overhead"))


def graphed_callable(function):
    return stepping(torch.cuda.make_graphed_callables(function, (ones(),)))


def by_hand(function):
    step, side, graph = stepping(function), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        results = step()
    return lambda: graph.replay() or results


def outputs(step, given):
    """Of several steps from a fixed seed. Each step's gradient must have that step's mask."""
    torch.manual_seed(1)
    if "generator" in given:
        given["generator"].manual_seed(1)
    seen = []
    for number in range(STEPS):
        if "key" in given:
            given["key"].copy_(tr.fold_in(KEY, number))
        y, grad = step()
        assert_same(grad, y)
        seen.append(y.cpu())
    assert len({tuple(y[0].tolist()) for y in seen}) == STEPS
    return torch.stack(seen)


def eager_outputs(source):
    given = SOURCES[source]()
    return outputs(stepping(layers(given)), given)


@pytest.mark.parametrize("source", SOURCES)
def test_inductors_graphs_equal_eager(source):
    given = SOURCES[source]()
    assert_same(outputs(reduce_overhead(layers(given)), given), eager_outputs(source))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("source", ["default", "GPU Generator", "GPU key"])
@pytest.mark.parametrize("capture", [graphed_callable, by_hand])
@pytest.mark.parametrize("compiled", [False, True])
def test_each_replay_draws_fresh_masks(source, capture, compiled):
    given = SOURCES[source]()
    function = torch.compile(layers(given), fullgraph=True) if compiled else layers(given)
    assert_same(outputs(capture(function), given), eager_outputs(source))


@pytest.mark.parametrize("capture", [reduce_overhead, lambda f: by_hand(torch.compile(f))])
def test_a_compiled_checkpoint_replays_with_its_default_keys(capture):
    def checkpointed(x):
        return tr.checkpoint(layers({}), x)

    assert_same(outputs(capture(checkpointed), {}), eager_outputs("default"))
