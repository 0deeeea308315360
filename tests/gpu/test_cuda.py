"""What only a GPU can show: graphs, streams, keys on the device, and no synchronisation."""

import math

import pytest
import torch
from distribution_table import FILLS
from helpers import KEY, assert_same, python
from table import DRAWS, each

import torchrand as tr

pytestmark = pytest.mark.cuda


def captured(function):
    """A graph of `function`, and the tensor that each replay rewrites."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@each(DRAWS)
@pytest.mark.parametrize("offset", [0, 3])
def test_keys_may_be_on_either_device(draw, offset):
    for key in (tr.key(1, offset), tr.key([1, 2, 3], offset)):
        expected = draw((3, 4099), key=key)
        assert_same(draw((3, 4099), device="cuda", key=key.cuda()), expected)
        assert_same(draw((3, 4099), key=key.cuda()), expected)


@each(DRAWS)
def test_each_replay_draws_new_values(draw):
    draw((999,), device="cuda")
    graph, result = captured(lambda: draw((999,), device="cuda"))
    graph.replay()
    first = result.clone()
    graph.replay()
    assert not torch.equal(result, first)


@each(DRAWS)
def test_replays_equal_a_generators_eager_draws(draw):
    generator, twin = tr.Generator(1, device="cuda"), tr.Generator(2)
    draw((999,), device="cuda", generator=generator)
    graph, result = captured(lambda: draw((999,), device="cuda", generator=generator))
    generator.manual_seed(2)
    for _ in range(3):
        graph.replay()
        assert_same(result, draw((999,), generator=twin))
    assert generator.get_offset() == twin.get_offset()


def test_backward_in_a_graph_uses_that_replays_mask():
    def step():
        x = torch.ones(999, device="cuda", requires_grad=True)
        y = tr.dropout(x)
        return y, torch.autograd.grad(y.sum(), x)[0]

    step()
    graph, (y, grad) = captured(step)
    for _ in range(2):
        graph.replay()
        assert_same(grad, y)


def test_capture_refuses_what_it_would_freeze():
    x, generator = torch.ones(9, device="cuda"), tr.Generator(1)

    def attempts():
        for source in ({"key": KEY}, {"generator": generator}, {"generator": torch.Generator()}):
            with pytest.raises(RuntimeError, match=r"CUDA graph.*GPU"):
                tr.dropout(x, **source)
        with pytest.raises(RuntimeError, match=r"CUDA graph.*GPU"):
            torch.ops.torchrand.dropout(x, KEY, 0.5)
        return x + 1

    captured(attempts)
    assert generator.get_offset() == 0


def test_it_runs_on_the_current_stream():
    x, side = torch.zeros(2**20, device="cuda"), torch.cuda.Stream()
    tr.dropout(x.fill_(0), key=KEY)  # loading a kernel would synchronise
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        y = tr.dropout(x.fill_(1), key=KEY)
    side.synchronize()
    assert_same(y, tr.dropout(torch.ones(2**20), key=KEY))


def test_it_runs_on_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_same(tr.randn(999, device="cuda:1", key=KEY.cuda(0)), tr.randn(999, key=KEY))
    assert torch.cuda.current_device() == 0


@each(DRAWS)
def test_nothing_synchronises(draw):
    sources = [{}, {"key": KEY}, {"key": tr.split(KEY, 3)}, {"key": KEY.cuda()}]
    sources += [{"generator": tr.Generator(1, device=where)} for where in ("cpu", "cuda")]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [draw((3, 99), device="cuda", **source) for source in sources]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.is_cuda for result in results)


@each([fill for fill in FILLS if torch.float32 in fill.dtypes])
def test_a_bad_element_becomes_nan(draw):
    first = torch.tensor([draw.params[0][0], math.nan], device="cuda")
    x = draw.function(first, *draw.params[0][1:], dtype=torch.float32)
    assert x.isnan().tolist() == [False, True]


def test_a_bad_integer_element_trips_an_assertion():
    call = "tr.bernoulli(torch.tensor([0.5, 2.0]).cuda(), dtype=torch.int64).cpu()"
    assert "device-side assert" in python("-c", f"import torch, torchrand as tr; {call}").stderr


def test_a_generator_on_the_gpu_is_ordered_between_streams():
    generator, twin, drawn = tr.Generator(1, device="cuda"), tr.Generator(1), []
    tr.rand(999, device="cuda", generator=tr.Generator(0, device="cuda"))  # loads the kernels
    for delay in (200_000_000, 0):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            drawn.append(tr.rand(999, device="cuda", generator=generator))
    torch.cuda.synchronize()
    for x in drawn:
        assert_same(x, tr.rand(999, generator=twin))


def test_a_generator_that_names_no_gpu_draws_on_the_tensors():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    named, unnamed = (torch.Generator(x).manual_seed(1) for x in (device, "cuda"))
    assert_same(*[tr.rand(999, device=device, generator=x) for x in (named, unnamed)])
