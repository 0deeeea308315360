"""The code that inductor writes for a GPU, from fake tensors and an H100's description."""

import re
import types
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from helpers import KEY, enabled
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode

import torchrand as tr
from torchrand._kernels import cuda

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
H100 = types.SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
)
FAKE = FakeTensorMode(allow_non_fake_inputs=True)


class Generated(BaseException):
    """Carries the code out of the compiler, before any of it is built or run."""


@pytest.fixture(autouse=True)
def no_gpu_is_needed(monkeypatch):
    def stop(graph):
        raise Generated(graph.codegen()[0].value)

    monkeypatch.setattr(GraphLowering, "compile_to_module", stop)
    monkeypatch.setattr(cuda, "problem", None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: H100)
    monkeypatch.setattr(CudaInterface, "get_device_properties", lambda *_: H100)
    monkeypatch.setattr(CudaInterface, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch._inductor.scheduler, "has_triton", lambda: True)
    monkeypatch.setattr(torch.utils._triton, "triton_hash_with_backend", lambda: "")
    torch.compiler.reset()
    settings = {"fx_graph_cache": False, "joint_graph_constant_folding": False}
    with torch._inductor.config.patch(**settings, compile_threads=1):
        yield


def on_gpu(tensor):
    with FAKE:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=0)


def generated(compiled, *args):
    """The Python that runs at each call, and that of each CUDA graph."""
    with pytest.raises(Generated) as caught:
        compiled(*args)
    code = caught.value.args[0]
    return re.findall(r"def call\(.*?return \(", code, re.S)[0], re.findall(
        r"def partition_\d+\(.*?return \(", code, re.S
    )


def ours(code):
    return re.findall(r"^ +(?:\w+ = )?torch\.ops\.torchrand\.(\w+)", code, re.M)


def kernels(code):
    return re.findall(r"(triton_\w+)\.run\(", code)


def blocks(x, weight, dropout):
    for _ in range(3):
        hidden = dropout(F.gelu(x @ weight + weight[0]))
        x = F.layer_norm(x + dropout(hidden @ weight), x.shape[-1:])
    return x


X, WEIGHT = torch.ones(512, 256, dtype=torch.bfloat16), torch.ones(256, 256, dtype=torch.bfloat16)


def forward(dropout, mode="reduce-overhead"):
    compiled = torch.compile(partial(blocks, dropout=dropout), fullgraph=True, mode=mode)
    return generated(compiled, on_gpu(X), on_gpu(WEIGHT))


@pytest.mark.parametrize("dropout", [tr.dropout, F.dropout])
def test_default_keys_are_drawn_inside_one_graph(dropout):
    with enabled():
        outside, (graph,) = forward(dropout)
    assert not ours(outside) + kernels(outside) and "cpu" not in graph
    assert ours(graph) == ["_draw_gpu_key", "_pin", *["_packed_mask"] * 6]
    assert len(kernels(graph)) == 6


@pytest.mark.parametrize("source", ["Generator", "key"])
def test_keys_from_the_cpu_are_copied_once_ahead_of_one_graph(source):
    given = {"Generator": {"generator": tr.Generator(1)}, "key": {"key": KEY}}[source]
    outside, (graph,) = forward(partial(tr.dropout, **given))
    assert ours(outside).count("_keys_on") == 1 and not kernels(outside)
    assert set(ours(graph)) == {"_packed_mask"}
    assert len(kernels(graph)) == len(kernels(forward(lambda x: x)[1][0])) == 6


def test_a_generator_on_the_gpu_gives_its_keys_ahead_of_one_graph():
    generator = tr.Generator._of(on_gpu(KEY))
    outside, (graph,) = forward(partial(tr.dropout, generator=generator))
    assert ours(outside).count("_reserve_key") == 1 and not kernels(outside)
    assert set(ours(graph)) <= {"_packed_mask", "_pin"} and len(kernels(graph)) == 6


def test_other_draws_are_captured_with_nothing_from_the_cpu():
    def draws(x):
        x = tr.alpha_dropout(x.sin(), 0.1, True) + tr.randn_like(x)
        return tr.categorical(torch.ops.torchrand.dropout(x.cos(), KEY, 0.5), temperature=0.5)

    outside, graphs = generated(torch.compile(draws, mode="reduce-overhead"), on_gpu(X))
    assert len(graphs) == 1 and "cpu" not in graphs[0]
    assert "_draw_gpu_key" in ours(graphs[0]) and not ours(outside)


def test_backward_is_one_graph_with_no_more_kernels_than_without_dropout():
    """Autograd cannot run on fake CUDA tensors, so the graph is taken on the CPU."""

    def backward(dropout):
        taken = []
        take = aot_autograd(
            fw_compiler=lambda module, _: make_boxed_func(module),
            bw_compiler=lambda module, _: taken.append(module) or make_boxed_func(module),
            partition_fn=torch._functorch.partitioners.min_cut_rematerialization_partition,
        )
        x, weight = X.clone().requires_grad_(), WEIGHT.clone().requires_grad_()
        torch.compile(blocks, backend=take)(x, weight, dropout).sum().backward()
        inputs = [on_gpu(node.meta["val"]) for node in taken[0].graph.find_nodes(op="placeholder")]
        return generated(compile_fx, taken[0], inputs)

    with torch._inductor.config.patch({"triton.cudagraphs": True}):
        (outside, (graph,)), (_, (plain,)) = backward(tr.dropout), backward(lambda x: x)
    assert ours(graph) == ["_packed_mask"] * 6 and not ours(outside) + kernels(outside)
    assert len(kernels(graph)) <= len(kernels(plain))
