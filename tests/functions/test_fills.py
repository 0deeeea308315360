"""The interface of the fills: sizes, dtypes, torch's keywords and memory."""

import inspect

import numpy as np
import pytest
import torch
from distribution_table import FILLS
from helpers import KEY, allocations, assert_same
from table import DRAWS, each, each_dtype

import torchrand as tr


def test_size_in_every_form():
    expected = tr.normal(size=(2, 3), key=KEY)
    for size in ([2, 3], torch.Size([2, 3]), torch.tensor([2, 3]), np.array([2, 3]), range(2, 4)):
        assert_same(tr.normal(size=size, key=KEY), expected)
        assert_same(tr.randn(size, key=KEY), expected)
    assert_same(tr.randn(2, np.int64(3), key=KEY), expected)
    assert_same(tr.randn(size=(2, 3), key=KEY), expected)
    assert tr.normal().shape == ()
    assert tr.normal(torch.zeros(3, 1), torch.ones(4)).shape == (3, 4)


def test_dtype_and_device_follow_tensors_and_then_the_defaults():
    half, wide = torch.ones(2, dtype=torch.float16), torch.ones(2, dtype=torch.float64)
    assert tr.normal(half, 1).dtype == tr.normal(half, wide[0]).dtype == torch.float16
    assert tr.normal(half, wide).dtype == torch.float64
    assert tr.binomial(torch.tensor([3]), 0.5).dtype == torch.float32
    assert tr.normal(half.to("meta"), 1).is_meta
    torch.set_default_dtype(torch.float64)
    try:
        assert tr.rand(2).dtype == tr.bernoulli(size=2).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"):
        assert tr.rand(2).is_meta and not tr.normal(half).is_meta


def test_torchs_keywords():
    expected = tr.uniform(size=(2, 3, 4, 5), key=KEY)
    leaf = tr.rand(2, 3, 4, 5, key=KEY, requires_grad=True, layout=torch.strided, pin_memory=False)
    assert leaf.is_leaf and leaf.requires_grad
    assert_same(leaf, expected)
    for out in (torch.empty(0), torch.empty(2, 3, 4, 5)):
        assert tr.rand(2, 3, 4, 5, out=out, key=KEY) is out
        assert_same(out, expected)
    like = tr.rand_like(
        expected.int(), dtype=torch.float32, memory_format=torch.channels_last, key=KEY
    )
    assert like.is_contiguous(memory_format=torch.channels_last)
    assert_same(like, expected)


@each([fill for fill in FILLS if fill.name != "randint"])  # whose bounds are as in torch
def test_the_twin_names_the_parameters_in_its_own_code(draw):
    twin = getattr(tr, draw.name + "_")
    schema = getattr(torch.ops.torchrand, draw.name + "_").default._schema
    positional = twin.__code__.co_varnames[: twin.__code__.co_argcount]
    assert positional == ("tensor", *[argument.name for argument in schema.arguments[2:-2]])
    assert {"generator", "key", "window"} <= set(inspect.signature(twin).parameters)
    with pytest.raises(TypeError, match=draw.name + "_"):
        draw.over(torch.empty(3, dtype=draw.dtypes[0]), size=3)


def test_a_parameter_may_be_the_tensor_being_filled():
    counts = torch.full((5000,), 80.0, dtype=torch.float64)
    expected = tr.binomial(counts, 0.4, key=KEY)
    assert_same(tr.binomial_(counts, counts, 0.4, key=KEY), expected)


@each_dtype(FILLS)
def test_a_fill_allocates_only_its_result(draw, dtype):
    out = torch.empty(300, 200, dtype=dtype).T
    first = torch.full(out.shape, draw.params[0][0], dtype=draw.dtypes[0])
    assert allocations(lambda: draw(out.shape, dtype)) == [out.nbytes]
    assert allocations(
        lambda: draw.function(first, *draw.params[0][1:], out.shape, dtype=dtype)
    ) == [out.nbytes]
    assert allocations(lambda: draw.over(out)) == []


@each(DRAWS)
def test_meta_tensors(draw):
    result = draw((2**20, 2**20), device="meta")
    assert result.is_meta and result.shape == (2**20, 2**20)


def test_slices_of_one_tensor_are_told_apart_without_memory():
    x = torch.zeros(100, 100)
    assert allocations(lambda: tr.normal_(x[:, 1:], x[:, :1])) == []
