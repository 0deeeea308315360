"""Devices that have no kernels of ours draw through the CPU, and get its bits.

torch's lazy device stands for them all. It computes on the CPU, but is another device to torch, and
its tensors have no memory that the entry could read.
"""

import contextlib
import copy
import json
from functools import partial

import pytest
import torch
import torch._lazy.ts_backend
import torch.nn.functional as F
from attention_cases import CASES
from helpers import KEY, assert_same, enabled, everything, python, saved_bytes
from table import DRAWS, each, each_dtype, each_function, each_source, positive, source
from torch import DispatchKey, Tensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchrand as tr
from torchrand import _known_answers

LAZY = "lazy"


@pytest.fixture(scope="module", autouse=True)
def backend():
    with contextlib.suppress(RuntimeError):  # it can be started only once in a process
        torch._lazy.ts_backend.init()


def on_lazy(values):
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.device.type == LAZY]


class Traffic(TorchDispatchMode):
    """Notes the dtypes on the lazy device and the copies from it, inside our operators too."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.fetched, self.depth = set(), [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, given = kwargs or {}, on_lazy(args)
        if func.namespace == "torchrand" and given:
            self.depth += 1
            with self:
                result = func._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
            self.depth -= 1
            return result
        # The device makes views and wraps new tensors by functionalisation, which a mode turns off.
        needs_it = torch.Tag.view_copy in func.tags or not (given or self.depth)
        with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Functionalize, not needs_it):
            result = func(*args, **kwargs)
        self.dtypes |= {x.dtype for x in on_lazy(result)}
        self.fetched += given if isinstance(result, Tensor) and result.is_cpu else []
        return result


def both_ways(function, device, around=None, **options):
    x = positive().detach().to(device).requires_grad_()
    with around or contextlib.nullcontext():
        y = function(x, **options)
        (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y)) if y.requires_grad else [y]
    assert y.device == x.device
    return y.detach().cpu(), gradient.cpu()


@each_dtype(DRAWS)
def test_every_draw_has_the_cpus_bits(draw, dtype):
    found = draw((5, 33), dtype, LAZY, key=KEY)
    assert found.device.type == LAZY
    assert_same(found.cpu(), draw((5, 33), dtype, key=KEY))


@each(DRAWS)
def test_in_place_with_batched_keys_and_a_window(draw):
    where = {"key": tr.split(KEY, 5).to(LAZY), "window": tr.Window((5, 50), (0, 7))}
    x = torch.zeros(5, 40, dtype=draw.dtypes[0], device=LAZY)
    draw.over(x[:, 3:36], **where)
    expected = draw((5, 33), draw.dtypes[0], key=tr.split(KEY, 5), window=where["window"])
    assert_same(x.cpu(), F.pad(expected, (3, 4)))


@each_source
@each_function
def test_every_function_and_its_gradient(function, kind):
    with torch.device(LAZY):
        found = both_ways(function, LAZY, **source(kind))
    expected = both_ways(function, "cpu", **source(kind))
    assert_same(found[0], expected[0])
    assert_close(found[1], expected[1])


@each_function
def test_no_function_needs_float64_on_the_device(function):
    with torch.device(LAZY):
        both_ways(function, LAZY, traffic := Traffic(), key=KEY)
    assert traffic.dtypes and torch.float64 not in traffic.dtypes


@pytest.mark.parametrize("function", [tr.dropout, tr.dropout2d, tr.drop_path])
def test_a_dropout_leaves_its_input_on_the_device_and_keeps_no_mask(function):
    x = torch.ones(4, 3, 8, 8, device=LAZY, requires_grad=True)
    with Traffic() as traffic:
        y = function(x, 0.3)
        y.backward(torch.ones_like(y))
    assert traffic.fetched == [] and saved_bytes(lambda: function(x, 0.3)) == 0
    assert_same(x.grad.cpu(), y.detach().cpu())


def test_a_draw_that_needs_its_input_is_seen_to_fetch_it():
    x = torch.ones(4, 3, device=LAZY)
    with Traffic() as traffic:
        tr.gaussian_noise(x, 0.3)
    assert [each.shape for each in traffic.fetched] == [x.shape]


@pytest.mark.parametrize("case", ["ragged", "causal", "grouped", "learned", "keys"])
def test_attention(case):
    CASES[case].check(torch.float32, LAZY)


BLOCKS = {
    "per_sample": partial(tr.per_sample, KEY, [5, 1, 9, 3]),
    "override": lambda: tr.override(tr.Generator(1), attention=True),
}


@pytest.mark.parametrize("block", BLOCKS)
def test_a_model_in_a_block(block):
    model, found = torch.nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), []
    for device in "cpu", LAZY:
        own = copy.deepcopy(model).to(device)

        def forward(x, own=own):
            with BLOCKS[block]():
                return own((x + torch.randn_like(x))[:, None].expand(4, 3, 6)) * x[:, None]

        found.append(both_ways(forward, device))
    assert_close(*found, rtol=1e-4, atol=1e-5)


OPTIMISERS = {
    "AdamW": tr.optim.AdamW,
    "stochastic": lambda weights: tr.optim.stochastic(torch.optim.SGD(weights, 0.1, momentum=0.9)),
}


@pytest.mark.parametrize("around", [contextlib.nullcontext, tr.override])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_noise_an_optimiser_and_an_average(name, around):
    def run(device):
        weights = [positive(n).detach().bfloat16().to(device).requires_grad_() for n in (7, 2000)]
        optimiser, ema = OPTIMISERS[name](weights), tr.optim.EMA(weights, 0.99)
        for key in tr.split(KEY, 3):
            tr.add_noise_(weights, 0.01, key=key, rounding="stochastic")
            for weight in weights:
                weight.grad = tr.randn_like(weight, key=key)
            optimiser.step()
            ema.update()
        return torch.cat([x.detach().cpu() for x in (*weights, *ema.averages)])

    with around():
        assert_same(run(LAZY), run("cpu"))


def test_an_optimiser_that_multiplies_matrices():
    def run(device):
        weight = torch.ones(4, 6).bfloat16().to(device).requires_grad_()
        weight.grad = positive().detach().bfloat16().to(device)
        tr.optim.stochastic(torch.optim.Muon([weight], 0.5)).step()
        return weight.detach().cpu()

    assert (run(LAZY) - 1).abs().max() > 0.1
    assert_close(run(LAZY), run("cpu"), rtol=0, atol=0.04)


def test_a_token_sampler_with_settings_and_a_filter_on_the_device():
    warpers = pytest.importorskip("transformers")

    def run(device):
        top_k, top_p = torch.tensor([3, 4, 5, 6]).to(device), torch.full((4,), 0.9).to(device)
        ids, logits = (
            torch.zeros(4, 1, dtype=torch.int64).to(device),
            positive().detach().to(device),
        )
        eta = warpers.EtaLogitsWarper(0.01, device=device)
        with Traffic() as traffic:
            sampler = tr.TokenSampler(tr.split(KEY, 4), top_k=top_k, top_p=top_p)
            sampler(ids, logits)
        scores = warpers.LogitsProcessorList([sampler, eta])(ids, logits)
        assert torch.float64 not in traffic.dtypes and sampler.log_probs.device == logits.device
        return torch.cat([scores.cpu(), sampler.log_probs.cpu()], 1)

    assert_same(run(LAZY), run("cpu"))


def test_tokens_brownian_motion_and_a_generator():
    def run(device):
        logits, sampler = (
            positive().detach().to(device),
            tr.TokenSampler(tr.split(KEY, 4), top_p=0.8),
        )
        return [
            sampler(torch.zeros(4, 1, dtype=torch.int64, device=device), logits),
            tr.BrownianMotion(0, 1, (2, 3), key=KEY, device=device)(0.2, 0.7),
            tr.rand(5, device=device, generator=tr.Generator(3, device=device)),
            tr.dirichlet([1, 2], 3, device=device, key=KEY),
            tr.permute(torch.arange(4, device=device), 1000, key=KEY),
            tr.choice(logits, 3, weights=logits[:, 0], key=KEY),
            tr.multinomial(
                logits, 2, out=torch.empty(4, 2, dtype=torch.int64, device=device), key=KEY
            ),
        ]

    for found, expected in zip(run(LAZY), run("cpu"), strict=True):
        assert found.device.type == LAZY
        assert_same(found.cpu(), expected)


BAD = {
    "a rate": lambda x, **s: tr.dropout(x, 2.0, **s),
    "a parameter": lambda x, **s: tr.normal(0, -x, **s),
    "a row": lambda x, **s: tr.multinomial(-x, 1, **s),
    "weights": lambda x, **s: tr.choice(x, 2, weights=-x[:, 0], **s),
}


@pytest.mark.parametrize("fault", BAD)
def test_bad_input_is_refused_as_on_the_cpu(fault):
    generator, messages = tr.Generator(0), []
    for device in "cpu", LAZY:
        with pytest.raises(ValueError) as error:
            BAD[fault](torch.ones(3, 2, device=device), generator=generator)
        messages.append(str(error.value))
    assert messages[0] == messages[1] and generator.get_offset() == 0


@pytest.mark.parametrize("converted", [enabled, everything])
@pytest.mark.filterwarnings("ignore:torchrand leaves")
def test_enable_leaves_an_accelerator_to_stock(converted, monkeypatch):
    """The lazy device is named as the accelerator. It runs stock's CPU kernels when it is read."""

    def accelerator(check_available=False):
        return None if check_available else torch.device(LAZY)

    monkeypatch.setattr(torch.accelerator, "current_accelerator", accelerator)

    def draw():
        torch.manual_seed(0)
        x = torch.ones(200, device=LAZY)
        return F.dropout(x) + torch.bernoulli(x / 2)

    expected = draw().cpu()
    with converted():
        found = draw()
    assert_same(found.cpu(), expected)


def test_the_check_of_an_install():
    assert _known_answers.wrong_on(LAZY) == []


AS_ON_ROCM = """
import json, torch
torch.version.hip, torch.version.cuda = "7.0", None
import torchrand as tr
from torchrand._arguments.devices import as_device, draws_through_cpu
gpu = as_device("test", "device", "cuda:0")
print(json.dumps([tr.info()["devices"]["cuda"], tr.info()["cuda"], draws_through_cpu(gpu)]))
"""


def test_a_torch_that_says_it_is_for_rocm_is_not_told_to_install_cuda():
    result = python("-c", AS_ON_ROCM)
    way, words, is_through_cpu = json.loads(result.stdout or result.stderr)
    assert "CPU" in way and is_through_cpu
    assert "ROCm" in words and not any(x in words for x in ("nvcc", "toolkit", "Install"))
