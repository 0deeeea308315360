"""What the entry does for a GPU, tried on an emulated one."""

import contextlib

import pytest
import torch
from emulated_gpu import emulated_gpu
from helpers import KEY, assert_same, enabled, everything

import torchrand as tr
from torchrand._functions.continuous import NORMAL
from torchrand._kernels import native

pytestmark = pytest.mark.emulated


@pytest.fixture
def gpu():
    with emulated_gpu() as gpu:
        yield gpu


def offer(*params, size=(3, 70), device="cuda", generator=None, key=None):
    return native.entry.draw_new(NORMAL.sampler, size, None, device, params, None, generator, key)


def test_every_source_and_parameter_gives_the_values_of_the_cpu(gpu):
    mean, keys = tr.randn(3, 70, key=KEY), tr.split(KEY, 3)
    assert_same(offer(1.0, 2.0, key=KEY), tr.normal(1, 2, (3, 70), key=KEY))
    assert gpu.state.device == 1
    assert_same(offer(1, torch.tensor(2), key=gpu(keys)), tr.normal(1, 2, (3, 70), key=keys))
    beside = offer(gpu(mean), 2.0, size=None, device=None, key=gpu(KEY))
    assert beside.is_marked
    assert_same(beside, tr.normal(mean, 2, key=KEY))
    for make in (lambda: tr.Generator(1), torch.Generator):
        assert_same(offer(0.0, 1.0, generator=make()), tr.randn(3, 70, generator=make()))


def test_what_python_must_move_or_refuse_is_declined(gpu):
    x, generator = torch.ones(3, 70), tr.Generator(1)
    assert offer(0.0, 1.0, key=tr.split(KEY, 3)) is None
    assert offer(0.0, 1.0, device="cpu", key=gpu(KEY)) is None
    for params in [(x, 1.0), (0.0, -1.0), (gpu(x), -1.0), (gpu(x), torch.tensor(-1.0))]:
        assert offer(*params, generator=generator) is None
    assert generator.get_offset() == 0 and gpu.state.launches == 0
    assert offer(0.0, gpu(-x)).isnan().all()


def test_a_captured_graph_takes_only_a_key_on_the_gpu(gpu):
    gpu.state.capturing, generator, state = 1, tr.Generator(1), torch.get_rng_state()
    for source in (
        {"key": KEY},
        {"generator": generator},
        {"generator": torch.default_generator},
    ):
        assert offer(0.0, 1.0, **source) is None
    assert generator.get_offset() == 0 and torch.equal(torch.get_rng_state(), state)
    assert_same(offer(0.0, 1.0, key=gpu(KEY)), tr.randn(3, 70, key=KEY))


@pytest.mark.parametrize("capturing", [0, 1])
@pytest.mark.parametrize("converted", [contextlib.nullcontext, enabled, everything])
def test_the_default_key_is_the_gpus_own(gpu, converted, capturing):
    gpu.state.capturing, state = capturing, torch.get_rng_state()
    twin = torch.Generator().set_state(gpu.generator.manual_seed(7).get_state())
    with converted():
        for _ in range(2):
            assert offer(0.0, -1.0) is None
            assert_same(offer(0.0, 1.0), tr.randn(3, 70, generator=twin))
    assert_same(torch.get_rng_state(), state)


def test_backward_has_the_key_of_forward(gpu):
    x, key = gpu(torch.ones(999)).requires_grad_(), gpu(KEY)
    with gpu.for_everything():
        for source in {}, {"key": key}:
            y = tr.dropout(x, **source)
            key.add_(8), tr.dropout(x)
            assert_same(torch.autograd.grad(y, x, torch.ones(999))[0], y)


def test_a_launch_goes_to_torchs_current_stream(gpu):
    for stream in (0x5000, None, 0x6000):
        gpu.streams[2, 1] = stream
        assert offer(0.0, 1.0) is not None
        assert gpu.state.stream == stream


@pytest.mark.parametrize(("current", "allocator"), [(1, "current"), (0, "general")])
def test_only_the_current_gpu_takes_the_quick_allocator(gpu, current, allocator):
    gpu.current, x = current, gpu(torch.ones(70, 3).t())
    for device in ("cuda:1", torch.device("cuda", 1)):
        assert_same(offer(0.0, 1.0, device=device, key=KEY), tr.randn(3, 70, key=KEY))
    offer(x, 1.0, size=None, device=None)
    like = tr.randn_like(x, key=KEY)
    assert gpu.allocators == [allocator] * 4
    assert_same(like, tr.randn(3, 70, key=KEY))
    assert allocator == "general" or like.stride() == x.stride()


def test_a_gpu_that_is_not_served_is_declined_and_asked_about_once(gpu):
    asked, generator = [], tr.Generator(1)
    gpu.use(lambda index: asked.append(index) or False)
    assert offer(0.0, 1.0, generator=generator) is None
    assert not native.entry.can_read(gpu(KEY))
    assert (asked, generator.get_offset(), gpu.state.launches) == ([1], 0, 0)
