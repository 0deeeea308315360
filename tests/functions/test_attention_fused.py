"""The Triton kernels, on a GPU or else under Triton's interpreter, as `make test-oldest` runs them.

The interpreter has no bfloat16, which tests/functions/test_attention.py covers on a GPU.
"""

import os

import pytest
import torch
from attention_cases import CASES, Case, ours, padding
from helpers import KEY, assert_same

import torchrand as tr
from torchrand._attention import fused
from torchrand._torch import compiler

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
pytestmark = pytest.mark.filterwarnings("ignore:::triton.*") if INTERPRETED else pytest.mark.cuda


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """The names of the kernels that have run."""
    names, kernel = [], fused.kernel
    monkeypatch.setattr(fused, "kernel", lambda name: names.append(name) or kernel(name))
    if INTERPRETED:
        monkeypatch.setattr(compiler, "GPU", "cpu")
        monkeypatch.setattr(fused, "can_launch", lambda _: True)
    return names


@pytest.mark.parametrize("case", CASES)
def test_against_float64(case, launched):
    CASES[case].check(torch.float16, DEVICE)
    expected = ["forward"] if CASES[case].learns_mask else ["forward", "by_queries", "by_keys"]
    assert launched == ([] if case == "a key for each weight" else expected)


@pytest.mark.parametrize("case", ["grouped", "five dimensions", "keys"])
def test_a_group_at_a_time(case, launched, monkeypatch):
    monkeypatch.setattr(fused, "_BITS_AT_ONCE", 1)
    CASES[case].check(torch.float16, DEVICE)
    bands = -(-CASES[case].q[-2] // 128)
    assert launched.count("forward") == torch.Size(CASES[case].k[:-2]).numel() * bands


@pytest.mark.parametrize(
    "case", ["causal", "causal, more queries", "causal, more keys", "boolean", "window"]
)
def test_a_long_mask_is_drawn_in_bands_and_never_past_the_diagonal(case, monkeypatch):
    drawn, draw = [], fused.draw_packed_mask

    def counting(words, *args):
        draw(words.fill_(-1), *args)  # a word is all ones with a chance of 0.3^32
        drawn.append((words.numel() * 32, words.ne(-1).cpu(), args[-1]))

    monkeypatch.setattr(fused, "_BITS_AT_ONCE", 1)
    monkeypatch.setattr(fused, "draw_packed_mask", counting)
    CASES[case].check(torch.float16, DEVICE)
    assert max(bits for bits, *_ in drawn) <= 128 * 320
    for _, is_drawn, reach in drawn:
        rows, words = torch.meshgrid(*map(torch.arange, is_drawn.shape[-2:]), indexing="ij")
        assert (is_drawn == (32 * words <= rows + reach)).all()
        assert (reach < torch.inf) == case.startswith("causal")


def test_the_mask_is_dropouts():
    q = torch.zeros(2, 1, 70, 16, dtype=torch.float16, device=DEVICE)
    weights = ours(q, q[:, :, :67], torch.eye(67).to(q), key=KEY)
    assert_same(weights != 0, tr.dropout(torch.ones(2, 1, 70, 67), 0.3, key=KEY) != 0)


def test_padding_with_the_least_float():
    """As transformers pads. The first sequence is all padding, and so sees every key alike."""
    mask = torch.zeros(3, 1, 1, 70).masked_fill(~padding(3, 70), torch.finfo(torch.float32).min)
    Case((3, 1, 20, 16), (3, 1, 70, 16), mask=mask).check(torch.float16, DEVICE)


def test_wider_heads_are_taken_blockwise(launched):
    Case((1, 1, 9, 136), (1, 1, 9, 136)).check(torch.float16, DEVICE)
    assert launched == []


def test_the_result_has_the_queries_layout_as_in_stocks_flash_kernel():
    q, k, v = (x.to(DEVICE) for x in CASES["grouped"].operands(torch.float16))
    assert ours(q, k, v, enable_gqa=True).transpose(1, 2).is_contiguous()


def test_vmap_of_gradients_is_a_loop(launched):
    q, k, v = (x.to(DEVICE) for x in CASES["five dimensions"].operands(torch.float16))
    gradient = torch.func.grad(lambda q, key: ours(q, k[0], v[0], key=key).sum())
    keys = tr.split(KEY, 2)
    expected = torch.stack([gradient(x, key) for x, key in zip(q, keys, strict=True)])
    torch.testing.assert_close(torch.func.vmap(gradient)(q, keys), expected)
    assert launched.count("by_queries") == 3
