"""What is compiled for a GPU, run on the CPU: fused masks, copied keys and a state that stays put.

test_generated_code.py reads the GPU's own code, and test_cuda_compiled.py runs it.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import KEY, assert_same, enabled, saved_bytes
from table import each_source, source
from torch._inductor.utils import run_and_get_code

import torchrand as tr
from torchrand._compiled.masks import packed_mask
from torchrand._kernels import cuda

pytestmark = pytest.mark.usefixtures("as_for_a_gpu")


def steps(function, *shapes, dtype=torch.float32):
    """The results and gradients of a step for each shape."""
    seen = []
    for shape in shapes:
        # Inductor skips a cast's rounding when it fuses that, so every dtype holds these values.
        x = tr.randn(shape, dtype=torch.bfloat16, key=KEY).to(dtype).requires_grad_()
        results = function(x)
        seen += results
        seen += torch.autograd.grad(results, x, [torch.ones_like(y) for y in results])
    return seen


def assert_as_eager(function, kind, *shapes, **options):
    """Returns the generated code."""
    compiled = torch.compile(partial(function, **source(kind)), fullgraph=True, **options)
    actual, code = run_and_get_code(steps, compiled, *shapes)
    for a, b in zip(actual, steps(partial(function, **source(kind)), *shapes), strict=True):
        assert a.stride() == b.stride()
        # A gradient is a sum, whose order is the compiler's.
        assert_same(a, b) if a.requires_grad else torch.testing.assert_close(a, b)
    return code


def calls(name, code):
    return code.count(f"= torch.ops.torchrand.{name}.default(")


@pytest.mark.parametrize("size", [(1,), (31,), (3, 64), (2, 3, 70), (70_000,)])
@pytest.mark.parametrize("offset", [0, 5])
def test_a_packed_mask_is_the_coins_of_bernoulli(size, offset, device):
    whole, start = [n + 9 for n in size], [4] * len(size)
    for key in (tr.key(1, offset), tr.key(range(size[0]), offset))[: len(size)]:
        words = packed_mask(key.to(device), 0.3, size, torch.device(device), whole, start).cpu()
        bits = (words.unsqueeze(-1) >> torch.arange(32) & 1).flatten(-2)[..., : size[-1]]
        window = tr.Window(whole, start)
        assert_same(bits, tr.bernoulli(0.3, size, dtype=torch.int64, key=key, window=window))


def geometries(x, **given):
    rows = tr.split(KEY, x.shape[0])
    window = tr.Window([n + 3 for n in x.shape], [0, 1, 2, 3])
    return [
        tr.dropout(x, 0.3, **given),
        tr.dropout(x.transpose(1, 3), 0.3, **given),
        tr.dropout(x.double(), 1.0, **given),
        tr.dropout(x.clone(), 0.3, inplace=True, **given),
        tr.dropout(x[0, 0, 0, 0], 0.3, **given),
        tr.dropout(x, 0.3, window=window, **given),
        tr.dropout(x, 0.3, mask_shape=(x.shape[2], 1), **given),
        tr.dropout2d(x, 0.3, window=window, **given),
        tr.drop_path(x, 0.3, **given),
        tr.dropout_add(x.half(), x[0].double(), 0.3, **given),
        tr.dropout(x, 0.3, key=rows),
        tr.dropout(x, 0.3, key=rows, window=window),
        tr.drop_path(x, 0.3, key=rows),
    ]


def test_fused_dropouts_give_the_bits_of_eager():
    for code in assert_as_eager(geometries, "generator", (4, 3, 5, 37), (4, 3, 5, 37)):
        assert calls("_packed_mask", code) and not calls("dropout", code) + calls("_restore", code)


def test_fused_dropout_of_half_precision():
    def run(function):
        return steps(lambda x: [function(x, 0.1, key=KEY)], (9, 37), dtype=torch.bfloat16)

    actual, code = run_and_get_code(run, torch.compile(tr.dropout, fullgraph=True))
    torch.testing.assert_close(actual, run(tr.dropout), rtol=0, atol=0)
    assert [calls("_packed_mask", each) for each in code] == [1, 1]


@each_source
def test_sizes_may_be_dynamic(kind):
    def dropouts(x, **given):
        window = tr.Window([n + 3 for n in x.shape], [1, 2, 3])
        return [tr.dropout1d(tr.dropout(x, 0.3, window=window, **given), 0.3, **given)]

    forward, backward = assert_as_eager(dropouts, kind, (8, 5, 37), (6, 7, 64), dynamic=True)
    assert calls("_packed_mask", forward) == calls("_packed_mask", backward) == 2


def test_a_size_that_depends_on_values_is_left_unfused():
    def positives(x, **given):
        return [tr.dropout(x[x > 0], 0.3, **given)]

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert calls("dropout", assert_as_eager(positives, "key", (99,))[0]) == 1


def layers(x, **given):
    tr.dropout(x, 0.0, **given)  # which moves the source, and is not sent to the GPU
    x = tr.dropout(x, 0.5, **given) * 2
    return [tr.alpha_dropout(tr.dropout(x, 0.5, **given) * x, 0.5, True, **given)]


def test_the_default_keys_are_drawn_in_one_call_and_no_mask_is_kept():
    forward, _ = assert_as_eager(layers, "default", (999,), (999,))
    assert calls("_draw_gpu_key", forward) == 1
    x = torch.ones(2**16, requires_grad=True)
    assert saved_bytes(lambda: torch.compile(lambda x: tr.dropout(x + 1) + 1)(x)) == 16


def test_the_keys_of_samples_are_copied_once():
    def in_block(x):
        with tr.per_sample(KEY, [1, 2, 3]):
            return layers(x)

    forward, _ = assert_as_eager(in_block, "default", (3, 33), (3, 33))
    assert calls("_keys_on", forward) == 1


def test_stock_dropout_is_fused_under_enable():
    with enabled():
        forward, _ = assert_as_eager(lambda x: [F.dropout(F.dropout(x))], "default", (99,), (99,))
    assert calls("_packed_mask", forward) == 2 and calls("_draw_gpu_key", forward) == 1


@pytest.mark.parametrize("kind", ["default", "generator"])
@pytest.mark.parametrize("budget", [0, 0.3, 1])
def test_recomputation_sees_the_keys_of_forward(kind, budget):
    def checkpointed(x, **given):
        return layers(tr.checkpoint(lambda x: layers(x, **given)[0] * x, x), **given)

    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_as_eager(checkpointed, kind, (99,), (99,))


def test_a_checkpoint_around_compiled_code_replays_its_generator():
    def run(wrap):
        inner = wrap(partial(layers, generator=tr.Generator(1)))
        return steps(lambda x: tr.checkpoint(inner, x), (99,), (99,))

    torch.testing.assert_close(run(partial(torch.compile, backend="aot_eager")), run(lambda f: f))


def test_a_generator_advances_at_one_address_which_is_all_that_a_replay_reads():
    generator, twin, x = tr.Generator(1), tr.Generator(1, 2**40), torch.ones(99)
    state, compiled = generator._state, torch.compile(partial(layers, generator=generator))
    compiled(x)
    state.copy_(twin.get_state())
    for _ in range(2):
        assert_same(compiled(x)[0], layers(x, generator=twin)[0])
    assert generator._state is state and torch.equal(state, twin.get_state())


@pytest.mark.parametrize("kind", ["key", "generator"])
def test_capture_refuses_a_source_on_the_cpu(kind, monkeypatch):
    x = torch.ones(99, requires_grad=True)
    compiled = torch.compile(partial(tr.dropout, **source(kind)), backend="aot_eager")
    compiled(x).sum().backward()
    monkeypatch.setattr(cuda, "is_capturing", lambda _: not torch.compiler.is_compiling())
    with pytest.raises(RuntimeError, match="would freeze a key"):
        compiled(x).sum().backward()
