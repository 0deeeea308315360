"""What Python does for a GPU's generators, streams and Triton, with stand-ins for those."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from attention_cases import CASES
from helpers import KEY
from torch.utils.flop_counter import FlopCounterMode

import torchrand as tr
from torchrand._attention import fused
from torchrand._sources import fresh_keys, source
from torchrand._torch import compiler


def under_a_dispatch_mode(generator):
    with FlopCounterMode(display=False):
        generator.reserve(8)


def under_grad(generator):
    torch.func.grad(lambda x: x * generator.reserve(8)[0])(torch.ones(()))


@pytest.mark.parametrize(
    "use",
    [
        lambda g: g.reserve(8),
        tr.Generator.get_state,
        lambda g: g.set_state(KEY),
        under_a_dispatch_mode,
        under_grad,
    ],
)
def test_a_generator_on_a_gpu_waits_for_the_stream_that_last_used_it(use, monkeypatch):
    first, second = mock.Mock(), mock.Mock()
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True))
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False))
    monkeypatch.setattr(torch.Tensor, "record_stream", kept_for := mock.Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: current)
    current = first
    generator = tr.Generator(1)
    for current in first, second, second, first:  # noqa: B007
        use(generator)
    assert second.mock_calls == [mock.call.wait_stream(first)]
    assert first.mock_calls == [mock.call.wait_stream(second)]
    assert kept_for.mock_calls == [mock.call(second), mock.call(first)]


@pytest.mark.parametrize(
    ("named", "drawn_on"), [("cuda", "cuda:1"), ("cuda:1", "cuda:1"), ("cuda:0", "cuda:0")]
)
def test_a_generator_that_names_no_gpu_serves_the_tensors(named, drawn_on, monkeypatch):
    monkeypatch.setattr(fresh_keys, "random_key", lambda _, device: str(device))
    generator = SimpleNamespace(device=torch.device(named), _cdata=0)
    assert source._reserve(generator, (9,), torch.device("cuda:1"), True) == drawn_on
    for_the_entry = fresh_keys._take_from_torch(generator, 9, 1, False)
    assert for_the_entry == ("cuda:1" if drawn_on == "cuda:1" else None)
    assert fresh_keys._take_from_torch(generator, 9, -1, False) is None


@pytest.mark.parametrize("lacking", ["C compiler", "Python.h"])
def test_where_triton_cannot_compile_attention_is_blockwise_and_warns_once(lacking, monkeypatch):
    triton = mock.Mock()
    if lacking == "C compiler":
        monkeypatch.setenv("PATH", ""), monkeypatch.delenv("CC", raising=False)
    else:
        triton.runtime.driver.active.get_current_target.side_effect = OSError("no Python.h")
    monkeypatch.setitem(sys.modules, "triton", triton)
    monkeypatch.setattr(compiler, "GPU", "cpu")
    monkeypatch.setattr(fused, "can_launch", lambda _: fused._triton_works())
    with pytest.warns(UserWarning, match=f"slower path.*no {lacking}") as warned:
        CASES["grouped"].check(torch.float16)
    assert len(warned) == 1


def test_a_gradient_of_zeros_without_memory_never_reaches_a_kernel(monkeypatch):
    addresses = []
    monkeypatch.setattr(compiler, "GPU", "cpu")
    monkeypatch.setattr(fused, "can_launch", lambda _: True)
    monkeypatch.setattr(fused, "forward", lambda *_: None)
    monkeypatch.setattr(fused, "backward", lambda _, grad, *rest: addresses.append(grad.data_ptr()))
    q = torch.ones(1, 2, 64, 64, dtype=torch.float16, requires_grad=True)
    tr.scaled_dot_product_attention(q, q, q, None, 0.1).sgn().sum().backward()
    assert len(addresses) == 1 and addresses[0] != 0
