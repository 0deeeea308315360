"""A value depends on the key, the index, the parameters and the dtype, and on nothing else."""

import os
import random

import pytest
import torch
from distribution_table import FILLS
from helpers import KEY, assert_same, cpu_path, threads
from table import DRAWS, PERTURBATIONS, each, each_dtype, each_params

import torchrand as tr


def shapes(count=12):
    """Seeded shapes, each with the source of randomness that made it."""
    chance = random.Random(1)
    for _ in range(count):
        sizes = [chance.choice([1, 2, 3, 5, 8, 13]) for _ in range(chance.randint(0, 3))]
        sizes.insert(chance.randint(0, len(sizes)), chance.choice([1, 4, 33, 64, 130, 1100]))
        yield chance, tuple(sizes)


def scrambled(chance, shape, dtype, device):
    """A tensor of this shape whose storage is permuted, offset and maybe stepped."""
    order = chance.sample(range(len(shape)), len(shape))
    steps = [chance.choice([1, 1, 1, 2]) for _ in shape]
    margin = chance.choice([0, 0, 1])
    sizes = [shape[d] * steps[d] + margin for d in order]
    base = torch.zeros(sizes, dtype=dtype, device=device)
    view = base[tuple(slice(margin, None, steps[d]) for d in order)]
    return base, view.permute([order.index(d) for d in range(len(shape))])


@each_dtype(DRAWS)
def test_any_instruction_set_and_device(draw, dtype, device):
    expected = draw((300_007,), dtype, key=KEY)
    for path in tr.info()["cpu_paths"]:
        with cpu_path(path):
            assert_same(draw((300_007,), dtype, device, key=KEY), expected)


@each_params(FILLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_instruction_set_and_device_under_strain(draw, params, dtype, device):
    dtype = dtype if dtype in draw.dtypes else draw.dtypes[0]
    actual = draw.function(*params, 30_011, dtype=dtype, device=device, key=KEY)
    with cpu_path("portable"):
        assert_same(actual, draw.function(*params, 30_011, dtype=dtype, key=KEY))


@pytest.mark.parametrize("offset", [4, 2**64 - 4096])
@each_dtype(DRAWS)
def test_any_instruction_set_on_rows_of_whole_blocks(draw, dtype, offset):
    """Such rows are drawn in step with Philox. There are enough to meet rare cases, in place."""
    source = {"key": tr.key(5, offset), "window": tr.Window((999, 1024), (0, 64))}
    results = []
    for path in tr.info()["cpu_paths"]:
        with cpu_path(path):
            results.append(draw.over(torch.ones(600, 256, dtype=dtype), **source))
        assert_same(results[-1], results[0])


@each(DRAWS)
def test_any_thread_count(draw):
    results = []
    for count in (1, 2, 5):
        with threads(count):
            results.append(draw((200_003,), key=KEY))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


@each_dtype(DRAWS)
def test_any_layout(draw, dtype, device):
    for chance, shape in shapes():
        base, view = scrambled(chance, shape, dtype, device)
        assert draw.over(view, key=KEY) is view
        assert_same(view, draw(shape, dtype, key=KEY))
        view.zero_()
        assert not base.any(), "it wrote outside the view"


@each_dtype(PERTURBATIONS)
def test_any_layout_of_an_input(draw, dtype, device):
    for chance, shape in shapes():
        x = torch.randn(shape).to(dtype)
        view = scrambled(chance, shape, dtype, device)[1].copy_(x)
        assert_same(draw.on(view, key=KEY), draw.on(x, key=KEY))
    expanded = torch.ones((), dtype=dtype, device=device).expand(7, 9)
    assert_same(draw.on(expanded, key=KEY), draw.on(expanded.contiguous(), key=KEY))


@each(PERTURBATIONS)
def test_dense_layouts_are_kept(draw):
    x = torch.randn(2, 5, 6, 7)
    for dense in (x.contiguous(memory_format=torch.channels_last), x.permute(3, 1, 0, 2)):
        assert draw.on(dense, key=KEY).stride() == tr.randn_like(dense).stride() == dense.stride()


@each(DRAWS)
def test_an_offset_skips_ahead_and_size_does_not_matter(draw, device):
    whole = draw((5000,), key=tr.key(3, 2**64 - 2000))
    for skip, n in [(0, 15), (0, 16), (1, 1), (7, 2500), (8, 4992), (2000, 3000), (2003, 64)]:
        part = draw((n,), device=device, key=tr.key(3, (skip - 2000) % 2**64))
        assert_same(part, whole[skip : skip + n])


@each(DRAWS)
def test_a_window_is_a_block_of_the_whole(draw, device):
    for chance, shape in shapes(20):
        start = [chance.randrange(size) for size in shape]
        block = [chance.randint(1, size - at) for size, at in zip(shape, start, strict=True)]
        keys = tr.split(KEY, shape[0]) if chance.random() < 0.4 else KEY
        index = tuple(slice(at, at + size) for at, size in zip(start, block, strict=True))
        own = keys[index[0]] if keys.dim() > 1 else keys
        actual = draw(block, device=device, key=own, window=tr.Window(shape, start))
        assert_same(actual, draw(shape, key=keys)[index])


@each(DRAWS)
def test_a_row_depends_on_its_own_key_alone(draw, device):
    for chance, shape in shapes():
        batch = chance.choice([(3,), (2, 2), (1,)])
        keys = tr.key(torch.randint(2**62, batch), torch.randint(100, batch))
        out = scrambled(chance, batch + shape, draw.dtypes[0], device)[1]
        rows = [draw(shape, out.dtype, key=key) for key in keys.reshape(-1, 2)]
        assert_same(draw.over(out, key=keys), torch.stack(rows).reshape(out.shape))
    keys = tr.split(KEY, 40)
    assert_same(draw((40,), device=device, key=keys), torch.stack([draw((), key=k) for k in keys]))


@each(FILLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tensor_parameters_give_each_element_what_its_numbers_would(draw, dtype, device):
    dtype = dtype if dtype in draw.dtypes else draw.dtypes[0]
    shape, kind = (37, 70), torch.int64 if draw.name == "randint" else torch.float64
    options = {"size": shape, "dtype": dtype, "key": KEY}
    alone = torch.stack([draw.function(*params, **options) for params in draw.params])
    for layout in (shape, (37, 1), (70,), ()):
        which = torch.randint(len(draw.params), layout)
        params = torch.tensor(draw.params, dtype=kind)[which].to(device).unbind(-1)
        assert_same(draw.function(*params, **options), alone.gather(0, which.expand(1, *shape))[0])
    for kind in draw.dtypes[:4]:
        first = torch.full(shape, draw.params[0][0], dtype=kind, device=device)
        assert_same(draw.function(first, *draw.params[0][1:], **options), alone[0])


@each_dtype(DRAWS)
def test_empty_and_zero_dimensional(draw, dtype, device):
    assert draw((3, 0, 2), dtype, device, key=KEY).shape == (3, 0, 2)
    assert draw((0, 4), dtype, device, key=tr.split(KEY, 0)).shape == (0, 4)
    assert_same(draw((), dtype, device, key=KEY), draw((1,), dtype, key=KEY)[0])


@each(DRAWS)
def test_positions_pass_2_to_the_32(draw, device):
    far = draw((1, 50), device=device, key=KEY, window=tr.Window((3, 2**32), (2, 5)))[0]
    assert_same(far, draw((50,), key=KEY + torch.tensor([0, 2**33 + 5])))
    assert not torch.equal(far.cpu(), draw((55,), key=KEY)[5:])


@pytest.mark.skipif(
    os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") < 10 << 30, reason="needs 5 GB"
)
def test_more_than_2_to_the_32_elements(device):
    heads = tr.bernoulli(0.5, 2**32 + 4099, dtype=torch.bool, device=device, key=KEY)
    for start in (2**31 - 4000, 2**32 - 4000):
        window = tr.Window(heads.shape, (start,))
        expected = tr.bernoulli(0.5, 8099, dtype=torch.bool, key=KEY, window=window)
        assert_same(heads[start : start + 8099], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flushing_subnormals_changes_nothing(dtype, device):
    expected = tr.normal(0, 1e-39, 100_000, dtype=dtype, key=KEY)
    assert (expected != 0).float().mean() > 0.9
    torch.set_flush_denormal(True)
    try:
        actual = tr.normal(0, 1e-39, 100_000, dtype=dtype, device=device, key=KEY)
        assert torch.tensor(1e-30) * 1e-10 == 0, "the caller's mode was not restored"
    finally:
        torch.set_flush_denormal(False)
    assert_same(actual, expected)
