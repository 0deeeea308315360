"""The PTX that nvcc made, run by tests/emulator through the library's own launch code."""

import itertools
import re
from functools import partial

import pytest
import torch
from distribution_table import FILLS, FLOATING
from emulated_gpu import BACKWARD, FORWARD, LOCKSTEP, PTX, emulated_gpu, library
from frozen_cases import cases, digest, golden
from helpers import KEY, assert_same
from native_build import fuzz, target_object
from table import DRAWS, each, each_dtype
from torch.utils._python_dispatch import TorchDispatchMode
from update_cases import after_steps, blended, mixed_tensors, with_noise

import torchrand as tr
from torchrand import _known_answers
from torchrand._functions import gpu_rows

pytestmark = pytest.mark.emulated


@pytest.fixture
def gpu():
    with emulated_gpu() as gpu:
        yield gpu


def on_both(gpu, draw):
    """What the emulated GPU draws, and what the CPU does."""
    expected, before = draw(), gpu.state.launches
    with gpu.for_everything():
        actual = draw()
    assert gpu.state.launches > before
    return actual, expected


def rare_forms():
    """Draws for the vector kernel's forms that random cases seldom reach."""
    x, wide = tr.rand(33, 21, key=KEY).T, torch.tensor(0.3, dtype=torch.float64)
    for draw in DRAWS:
        for dtype in draw.dtypes:
            yield lambda draw=draw, dtype=dtype: draw.over(x.to(dtype, copy=True), key=KEY)
    for dtype in (torch.float32, torch.bfloat16):
        yield partial(tr.stochastic_round, x, dtype, key=KEY)
        yield from (partial(f, x.to(dtype), wide, key=KEY) for f in (tr.merge, tr.dropout_add))
    for dtype, transposed in itertools.product([torch.float32, torch.float64], [True, False]):
        own = (x if transposed else x.T).to(dtype)
        yield from (partial(update, [own]) for update in (with_noise, after_steps, blended))
    yield partial(tr.bernoulli, x.T, dtype=torch.bool, key=KEY)
    yield partial(tr.randint, torch.arange(1, 99), (98,), key=KEY)


def test_every_kernel_gives_the_bits_of_the_cpu(gpu, monkeypatch):
    """The fuzzer has every dtype, strides, windows, batched keys, tensors and ragged sizes."""
    monkeypatch.setenv("PTX", str(PTX))
    result = fuzz("emulated", [target_object("portable", ["-O0"]), library()], ["-O1"], [60])
    assert "emulated matches portable" in result.stdout, result.stdout[-300:] + result.stderr
    ran = set(re.findall(r"ran (\w+)", result.stdout))
    for draw in rare_forms():
        assert_same(*on_both(gpu, draw))
        ran.add(gpu.state.kernel.decode())
    kernels = set(re.findall(r"\.entry (\w+)", PTX.read_text()))
    assert len(kernels) > 100 and not kernels - ran


@pytest.mark.parametrize("part", range(4))
def test_the_released_digests(gpu, part):
    chosen, expected = list(cases())[part::4], golden()
    with gpu.for_everything():
        actual = {name: digest(function("cpu")) for name, function in chosen}
    assert actual == {name: expected[name] for name in actual}
    assert gpu.state.launches >= len(chosen)


def test_the_first_runs_report_reaches_every_kind_of_kernel(gpu):
    kinds = set()
    for name, is_right in _known_answers.CHECKS.items():
        with gpu.for_everything():
            assert is_right("cpu"), name
        kinds.add(kind_of(gpu.state.kernel.decode()))
    assert kinds == set(map(kind_of, re.findall(r"\.entry (\w+)", PTX.read_text())))


def kind_of(kernel):
    """From its mangled name: the template, and a vector kernel's form or a filter's team."""
    return re.search(r"[a-z]+_kernel", kernel)[0], *re.findall(
        r"FormE(\d)|Filter.*Li(\d+)E", kernel
    )


@pytest.fixture(scope="module")
def rare_keys():
    """Keys that start just before a word within 2^-17 of an end, or a halfword that ties."""
    words = tr.bits(2**23, key=tr.key(1))
    at_an_end = words.abs().topk(40, largest=False).indices
    assert words[at_an_end].abs().max() < 2**15
    ties = []
    for p in (0.3, 0.5):  # the perturbations' rate, and a rounding's fraction
        step = int(p * 2**16)
        below, above = (tr.bernoulli(x / 2**16, 2**20, key=tr.key(1)) for x in (step, step + 1))
        ties.append((below != above).nonzero().flatten())
    positions = torch.cat([at_an_end, *ties])
    return tr.key(1, torch.cat([positions // 8 * 8, positions - 3]))


@each_dtype(DRAWS)
def test_tails_and_ties(gpu, draw, dtype, rare_keys):
    assert_same(*on_both(gpu, lambda: draw((len(rare_keys), 9), dtype, key=rare_keys)))


@each([fill for fill in FILLS if torch.float32 in fill.dtypes])
@pytest.mark.parametrize("dtype", FLOATING)
def test_a_tensor_parameter_beside_numbers_that_float32_rounds(gpu, draw, dtype, rare_keys):
    first, *rest = draw.params[0]
    tensor = torch.full((len(rare_keys), 9), first, dtype=dtype)
    rest = [x * 1.1 for x in rest]
    assert_same(
        *on_both(gpu, lambda: draw.function(tensor, *rest, dtype=torch.float32, key=rare_keys))
    )


def test_a_number_that_rounds_to_a_valid_one_is_still_invalid(gpu):
    mean, tiny = gpu(torch.ones(9)), torch.tensor(-1e-60, dtype=torch.float64)
    out = gpu(torch.zeros(9))
    torch.ops.torchrand.normal_(out, KEY, mean, tiny)
    assert out.isnan().all()


@pytest.mark.parametrize("dtype", FLOATING)
def test_a_stochastic_sum_of_any_bits(gpu, dtype):
    """That takes in subnormals, the largest numbers, NaN, and a few ties."""
    x = tr.bits(2**18 * dtype.itemsize // 4, key=KEY).view(dtype)
    x[::7] = 0
    for other, alpha in (x.flip(0), 1.0), (x, 0.01), (x, 1e-3), (x, -1.0):
        assert_same(
            *on_both(
                gpu, lambda o=other, a=alpha: tr.stochastic_add_(x.clone(), o, alpha=a, key=KEY)
            )
        )


@pytest.mark.parametrize("update", [with_noise, after_steps, blended])
@pytest.mark.parametrize("sharded", [False, True])
def test_updates_of_mixed_lists(gpu, update, sharded):
    assert_same(*on_both(gpu, lambda: update(mixed_tensors(), sharded=sharded)))


def test_many_tensors_take_few_launches(gpu):
    tensors = [torch.ones(i % 9 + 1, dtype=torch.bfloat16) for i in range(500)]
    with gpu.for_everything():
        actual = after_steps(tensors, steps=1)
    assert gpu.state.launches == 14
    assert_same(actual, after_steps(tensors, steps=1))


def test_a_draw_large_enough_for_threads_to_take_turns(gpu):
    size = 2**21 + 37
    assert_same(*on_both(gpu, lambda: tr.rand(size, key=KEY)))
    assert gpu.state.blocks * gpu.state.threads < size / 4 / 1.9


def filtered(rows, classes):
    return tr.filter_logits(tr.randn(rows, classes, key=KEY), top_k=40, top_p=0.9)


@pytest.mark.parametrize(("classes", "threads"), [(50, 32), (1024, 32), (1025, 512)])
def test_a_short_row_is_filtered_by_one_warp(gpu, classes, threads):
    assert_same(*on_both(gpu, lambda: filtered(24, classes)))
    assert gpu.state.blocks * gpu.state.threads == 24 * threads


class Launches(TorchDispatchMode):
    """Counts torch's operators that a GPU would launch a kernel for."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not (function.is_view or re.search("empty|scalar|resolve", str(function)))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("mode", [gpu_rows.LOGITS, gpu_rows.WEIGHTS])
def test_samples_from_a_vocabulary_take_few_launches(gpu, mode):
    x, out = tr.rand(16, 128256, key=KEY), torch.empty(16, 4, dtype=torch.int64)
    temperature = torch.ones(16, 1, dtype=torch.float64)
    with gpu.for_everything(), Launches() as launches:
        gpu_rows.choose(out, x, KEY, temperature, mode)
    assert launches.count + gpu.state.launches <= 20
    is_logits = mode == gpu_rows.LOGITS
    assert_same(
        out, tr.categorical(x, 4, key=KEY) if is_logits else tr.multinomial(x, 4, True, key=KEY)
    )


# The emulator must be able to fail.


def plant(gpu, folder, right, wrong):
    text, count = re.subn(right, wrong, PTX.read_text())
    assert count > 0
    (folder / "faulty.ptx").write_text(text)
    gpu.library.load_ptx(bytes(folder / "faulty.ptx"))


def is_right(gpu, draw):
    try:
        return torch.equal(*on_both(gpu, draw))
    except RuntimeError as error:
        assert "PTX: " in str(error)
        return False


def test_a_contracted_multiply_add_is_caught(gpu, tmp_path):
    def draw():
        return tr.gaussian_noise(torch.ones(999), 0.3, key=KEY)

    assert is_right(gpu, draw)
    pair = r"(mul\.rn\.f32 (%f\d+), (%f\d+, %f\d+);\n)"
    pair += r"add\.rn\.f32 (%f\d+), (?:\2, (%f\d+)|(%f\d+), \2);"
    plant(gpu, tmp_path, pair, r"\1fma.rn.f32 \4, \3, \5\6;")
    assert not is_right(gpu, draw)


@pytest.mark.parametrize(("classes", "barrier"), [(300, r"bar\.warp\.sync"), (5000, r"bar\.sync")])
def test_a_missing_barrier_is_caught(gpu, tmp_path, classes, barrier):
    def verdicts():
        found = {}
        for gpu.state.order in LOCKSTEP, FORWARD, BACKWARD:
            found[gpu.state.order] = is_right(gpu, lambda: filtered(3, classes))
        return found

    assert all(verdicts().values())
    plant(gpu, tmp_path, rf"{barrier} \S+;", "")
    # Threads in lockstep need no barrier within their warp, so only the other orders show that one.
    assert verdicts() == {LOCKSTEP: classes == 300, FORWARD: False, BACKWARD: False}


def test_two_steps_with_no_barrier_between_them_are_caught(gpu, tmp_path):
    """Each step has a barrier at both ends. These stand between clearing and adding to sums."""
    barrier, between = r"bar\.sync \S+;", r"((?:(?!bar\.sync)[\s\S])*?"
    plant(gpu, tmp_path, rf"{barrier}{between}){barrier}{between}atom\.shared\.add)", r"\1\2")
    gpu.state.order = FORWARD
    assert not is_right(gpu, lambda: filtered(3, 5000))


def test_a_wrong_shuffle_is_caught(gpu, tmp_path):
    def draw():
        return tr.categorical(tr.randn(20, 9000, key=KEY), key=KEY)

    assert is_right(gpu, draw)
    halves = r"(shfl\S+ \S+ )(%r\d+)(,.*\n\s*shfl\S+ \S+ )(%r\d+)"  # of a double, which are swapped
    plant(gpu, tmp_path, halves, r"\1\4\3\2")
    assert not is_right(gpu, draw)


@pytest.mark.parametrize("access", [r"st\.global\.f32 ", r"ld\.global\.[fu]32 %\w+, "])
def test_an_index_one_too_far_is_caught(gpu, tmp_path, access):
    plant(gpu, tmp_path, rf"({access}\[%rd\d+)\]", r"\1+4]")
    with pytest.raises(RuntimeError, match="out of bounds"):
        on_both(gpu, lambda: tr.dropout(torch.ones(37), key=KEY))


SOURCES_OF_UNSET = {
    "a register": "",
    "local memory": ".local .align 4 .b8 spare[4]; ld.local.u32 %unset, [spare];",
}


@pytest.mark.parametrize("source", SOURCES_OF_UNSET)
def test_a_read_before_a_write_is_caught(gpu, tmp_path, source):
    """Each result is mixed with what nothing has written, which is harmless only if that is 0."""

    def draw():
        return tr.beta(torch.full((999,), 0.5), 2.0, key=KEY)

    def plant_before_stores(load):
        store = r"(?m)^st\.global\.f32 \[[^]]*\], (%f\d+);"
        plant(gpu, tmp_path, store, load + r" xor.b32 \1, \1, %unset; \g<0>")

    plant_before_stores("mov.b32 %unset, 0;")
    assert is_right(gpu, draw)
    plant_before_stores(SOURCES_OF_UNSET[source])
    assert not is_right(gpu, draw)


def test_an_unknown_instruction_is_an_error(gpu, tmp_path):
    plant(gpu, tmp_path, r"fma\.rn\.f32", "mad.f32")
    with pytest.raises(RuntimeError, match=r"unknown instruction mad\.f32"):
        on_both(gpu, lambda: tr.randn(9, key=KEY))
