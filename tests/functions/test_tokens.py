"""Top-k, top-p and min-p, and the TokenSampler."""

import math
import pickle
import sys
from functools import partial

import pytest
import torch
from distribution_table import FLOATING
from helpers import KEY, ROOT, assert_rate, assert_same, cpu_path, threads

import torchrand as tr

INF = math.inf
SETTINGS = [
    {},
    {"top_k": 1},
    {"top_k": 7},
    {"top_k": 10**6},
    {"top_p": 0.0},
    {"top_p": 0.61},
    {"top_p": 0.999, "temperature": 2.5},
    {"min_p": 0.07},
    {"min_p": 1.0},
    {"top_k": 0, "top_p": 1.0, "min_p": 0.0},
    {"top_k": 40, "top_p": 0.87, "min_p": 0.02, "temperature": 0.7},
]
each_setting = pytest.mark.parametrize("settings", SETTINGS, ids=str)


def kept_by_sorting(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Row by row, in float64."""
    rows = []
    for row in logits.double().reshape(-1, logits.shape[-1]):
        values = row.sort(descending=True).values
        if 0 < top_k < len(values):
            values = values[values >= values[top_k - 1]]
        weights = ((values - values[0]) / temperature).exp()
        if top_p < 1:
            last = (weights.cumsum(0) < top_p * weights.sum()).sum()
            values, weights = values[: last + 1], weights[: last + 1]
        rows.append((row >= values[weights >= min_p][-1]) & (row > -INF))
    return torch.stack(rows).view(logits.shape)


def hostile(classes, dtype):
    """Rows that are plain, tied, masked, far from 0, nearly flat, and all zeros of either sign."""
    x = 3 * tr.randn(6, classes, key=KEY, dtype=torch.float64)
    x[1], x[3], x[4], x[5] = x[1].round(), x[3] - 100, 1 + x[4] * 1e-6, x[5] * 0
    x[2, 1::3] = -INF
    return x.to(dtype)


@each_setting
@pytest.mark.parametrize("dtype", FLOATING, ids=str)
def test_the_kept_set_against_a_sort(settings, dtype, device):
    for classes in (1, 2, 63, 1025, 20_011):
        logits = hostile(classes, dtype)
        expected = logits.masked_fill(~kept_by_sorting(logits, **settings), -INF)
        assert_same(tr.filter_logits(logits.to(device), **settings), expected)


@each_setting
def test_the_kept_set_against_hugging_faces_warpers(settings):
    """They break top-p's ties by position, so there the rows have none."""
    transformers = pytest.importorskip("transformers")
    logits = hostile(3000, torch.float64)[[0, 2, 3] if "top_p" in settings else slice(None)]
    scores = logits / settings.get("temperature", 1.0)
    for name, warper in {"top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}.items():
        if settings.get(name, "absent") != "absent" and (name, settings[name]) != ("top_k", 0):
            scores = getattr(transformers, f"{warper}LogitsWarper")(settings[name])(None, scores)
    assert_same(tr.filter_logits(logits, **settings).isfinite(), scores.isfinite())


def test_settings_for_each_row(device):
    off = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    rows = [off | settings for settings in SETTINGS]
    logits, keys = 3 * tr.randn(2, len(rows), 500, key=KEY), tr.split(KEY, 2 * len(rows))
    keys = keys.view(2, -1, 2)
    tensors = {
        name: torch.tensor([row[name] for row in rows], dtype=type(off[name])) for name in off
    }
    tensors["top_p"] = tensors["top_p"].to(device)[:, None].expand(2, -1, 1)
    kept = tr.filter_logits(logits.to(device), **tensors)
    tokens = tr.categorical(logits.to(device), key=keys, **tensors)
    for i, row in enumerate(rows):
        assert_same(kept[:, i], tr.filter_logits(logits[:, i], **row))
        assert_same(tokens[:, i], tr.categorical(logits[:, i], key=keys[:, i], **row))


@pytest.mark.parametrize("path", tr.info()["cpu_paths"])
def test_the_same_on_every_path_layout_and_thread_count(path):
    logits, keys = hostile(40_000, torch.float32), tr.split(KEY, 6)
    for settings in SETTINGS[2::3]:
        expected = (
            tr.filter_logits(logits, **settings),
            tr.categorical(logits, key=keys, **settings),
        )
        with cpu_path(path), threads(3):
            for x in (logits, logits.T.contiguous().T, logits.repeat_interleave(2, -1)[:, ::2]):
                assert_same(tr.filter_logits(x, **settings), expected[0])
                assert_same(tr.categorical(x, key=keys, **settings), expected[1])


@each_setting
@pytest.mark.parametrize("samples", [None, 5])
def test_categorical_draws_from_what_is_kept(settings, samples, device):
    logits, first, second = hostile(2500, torch.float32), tr.Generator(1), tr.Generator(1)
    kept, temperature = tr.filter_logits(logits, **settings), settings.get("temperature", 1.0)
    expected = tr.categorical(kept, samples, temperature=temperature, generator=first)
    assert_same(tr.categorical(logits.to(device), samples, generator=second, **settings), expected)
    assert first.get_offset() == second.get_offset()


def test_frequencies(device):
    logits, n = torch.tensor([1.0, -1.0, 2.0, 0.5, 0.5, -INF, 0.0, 1.5]), 200_000
    settings = {"temperature": 0.8, "top_k": 6, "top_p": 0.85, "min_p": 0.1}
    kept = kept_by_sorting(logits, **settings)
    assert kept.sum() == 5
    tokens = tr.categorical(logits.to(device).expand(n, -1), key=KEY, **settings)
    expected = (logits.double() / 0.8).masked_fill(~kept, -INF).softmax(-1)
    for hits, p in zip(tokens.bincount(minlength=8), expected.tolist(), strict=True):
        assert_rate(hits, n, p)


def test_a_temperature_of_zero_and_the_ends_of_the_range():
    logits = torch.tensor([1.0, 3.0, 3.0, 2.0])
    for settings, kept in ({"top_k": 3}, 3), ({"top_p": 0.99}, 2), ({"min_p": 1e-30}, 2), ({}, 4):
        assert tr.filter_logits(logits, temperature=0, **settings).isfinite().sum() == kept
        assert tr.categorical(logits, temperature=0, **settings) == 1
    for dtype in FLOATING:
        most = torch.finfo(dtype).max
        ends = torch.tensor([-most, most, 0.0], dtype=dtype)
        assert tr.filter_logits(ends, top_p=0.9, min_p=0.1).tolist() == [-INF, most, -INF]
        assert tr.filter_logits(ends, top_k=2).tolist() == [-INF, most, 0]
    assert tr.filter_logits(torch.ones(0, 5), top_k=2).shape == (0, 5)


def test_gradients_pass_through_the_kept_logits():
    logits = tr.randn(3, 9, key=KEY, dtype=torch.float64, requires_grad=True)
    kept, top = kept_by_sorting(logits, top_k=4), partial(tr.filter_logits, top_k=4)
    assert_same(torch.autograd.grad(top(logits), logits, torch.ones(3, 9))[0], kept.double())
    chosen = logits.argmax(-1, keepdim=True)
    function = lambda x: top(x).log_softmax(-1).gather(-1, chosen)  # noqa: E731
    assert torch.autograd.gradcheck(function, logits, check_forward_ad=True)
    assert_same(torch.func.vmap(top)(logits), top(logits))


@pytest.mark.parametrize("function", [tr.categorical, tr.filter_logits])
@pytest.mark.parametrize("row", [[0.0, math.nan], [0.0, -math.nan], [INF, 0.0], [-INF, -INF]])
def test_a_bad_row(function, row):
    state = torch.get_rng_state()
    with pytest.raises(ValueError, match=r"finite maximum.* in row \(1,\)"):
        function(torch.tensor([[1.0, 2.0], row]), top_k=1, top_p=0.5)
    assert_same(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "function", [tr.categorical, tr.filter_logits, lambda _, **s: tr.TokenSampler(KEY, **s)]
)
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("top_k", -2, ValueError),
        ("top_k", 1.5, TypeError),
        ("top_k", torch.tensor([1, -2]), ValueError),
        ("top_k", torch.tensor([1.0, 2.0]), TypeError),
        ("top_p", 1.1, ValueError),
        ("top_p", math.nan, ValueError),
        ("top_p", torch.tensor([0.5, math.nan]), ValueError),
        ("min_p", -0.1, ValueError),
        ("min_p", "a tenth", TypeError),
        ("temperature", -1.0, ValueError),
    ],
)
def test_a_bad_setting(function, name, value, error):
    with pytest.raises(error, match=name):
        function(torch.zeros(2, 5), **{name: value})


def test_the_operators(device):
    logits, ops = tr.randn(3, 9, key=KEY, device=device, requires_grad=True), torch.ops.torchrand
    expected = tr.filter_logits(logits, temperature=0.5, top_k=4, top_p=0.75)
    tensors = [torch.tensor([value] * 3, device=device) for value in (0.5, 4, 0.75)]
    for operator, settings in (
        (ops.filter_logits.default, (0.5, 4, 0.75)),
        (ops.filter_logits.tensor, tensors),
    ):
        assert_same(operator(logits, *settings), expected)
        torch.library.opcheck(operator, (logits, *settings))


def continued(sampler, prompts, logits):
    """The new tokens, for a model that gives these logits at every step."""
    tokens = prompts
    for _ in range(4):
        scores = sampler(tokens, logits)
        assert (scores.isfinite().sum(-1) == 1).all()
        tokens = torch.cat([tokens, scores.argmax(-1, keepdim=True)], -1)
    return tokens[:, prompts.shape[1] :]


def test_a_samplers_nth_token_comes_from_the_key_folded_with_n(device):
    logits, keys = tr.randn(3, 999, key=KEY), tr.key([1, 2, 3])
    settings = {"temperature": 0.9, "top_p": torch.tensor([0.5, 0.9, 1.0])}
    expected = [tr.categorical(logits, key=tr.fold_in(keys, n), **settings) for n in range(4)]
    sampler = tr.TokenSampler(keys, **settings)
    for length in (2, 2, 6, 0):  # it is reused, once for prompts as long as its last text
        prompts = torch.zeros(3, length, dtype=torch.int64, device=device)
        assert_same(continued(sampler, prompts, logits.to(device)), torch.stack(expected, 1))


@pytest.mark.filterwarnings("ignore:torchrand.TokenSampler has one key")
def test_a_sampler_goes_on_with_its_last_text_unless_it_is_reset():
    sampler, logits, prompts = tr.TokenSampler(KEY), torch.zeros(2, 999), torch.ones(2, 1).long()
    first = continued(sampler, prompts, logits)
    assert_same(first[0], first[1])  # one key serves every row alike
    text = torch.cat([prompts, first], -1)
    assert not torch.equal(continued(sampler, text, logits), first)
    continued(sampler, prompts, logits)
    sampler.reset()
    assert_same(continued(sampler, text, logits), first)


def test_a_sampler_follows_assisted_decoding_back():
    sampler, logits, prompt = tr.TokenSampler(KEY), torch.zeros(1, 999), torch.ones(1, 3).long()
    made = continued(sampler, prompt, logits)
    corrected = torch.cat([prompt, made[:, :1], made[:, 1:2] + 1], -1)
    assert_same(continued(sampler, corrected, logits)[:, :2], made[:, 2:])


def test_an_operator_names_a_bad_setting():
    compiled = torch.compile(tr.categorical, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="top_p must be in"):
        compiled(torch.zeros(2, 5), top_p=torch.tensor([2.0, 0.5]), key=KEY)


def test_a_sampler_refuses_another_number_of_rows():
    with pytest.raises(ValueError, match="one key for each of the 2 rows"):
        tr.TokenSampler(tr.key([1, 2, 3]))(torch.ones(2, 1).long(), torch.zeros(2, 9))


@pytest.mark.parametrize(
    "top_k", [-1, 9, sys.maxsize, 2**70, torch.tensor([-1, sys.maxsize]), torch.tensor(-1).char()]
)
def test_a_top_k_that_is_off(top_k, device):
    logits, keys = tr.randn(2, 9, key=KEY, device=device), tr.split(KEY)
    prompts = torch.ones(2, 1, dtype=torch.int64, device=device)
    assert_same(tr.filter_logits(logits, top_k=top_k), logits)
    assert_same(
        tr.categorical(logits, 50, top_k=top_k, key=KEY), tr.categorical(logits, 50, key=KEY)
    )
    samplers = tr.TokenSampler(keys, top_k=top_k), tr.TokenSampler(keys)
    assert_same(*[continued(sampler, prompts, logits) for sampler in samplers])


def test_a_top_k_that_is_off_in_the_operator_and_in_compiled_code():
    logits = tr.randn(2, 9, key=KEY)
    compiled = torch.compile(tr.filter_logits, backend="aot_eager", fullgraph=True)
    for top_k in (-1, sys.maxsize):
        assert_same(torch.ops.torchrand.filter_logits(logits, 1.0, top_k), logits)
        assert_same(compiled(logits, top_k=torch.tensor(top_k)), logits)


def test_tied_logits_are_greedy_only_at_a_temperature_of_zero():
    logits = torch.tensor([0.0, 1.0, 1.0]).expand(99, 3)
    assert tr.categorical(logits, top_k=1).unique().tolist() == [1, 2]
    assert tr.categorical(logits, temperature=0).unique().tolist() == [1]


@each_setting
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_log_probs(settings, dtype, device):
    logits, sampler = hostile(63, dtype), tr.TokenSampler(tr.split(KEY, 6), **settings)
    assert sampler.log_probs.shape == (0, 0)
    scores = logits.double() / settings.get("temperature", 1.0)
    expected = scores.masked_fill(~kept_by_sorting(logits, **settings), -INF).log_softmax(-1)
    for length in (3, 1):
        prompts = torch.full((6, length), length, device=device)
        tokens = continued(sampler, prompts, logits.to(device)).cpu()
        wanted = expected.gather(-1, tokens).to(torch.promote_types(dtype, torch.float32))
        torch.testing.assert_close(sampler.log_probs.cpu(), wanted)


def test_log_probs_of_greedy_rows_and_of_texts_that_go_back_or_start_again():
    temperature, logits = torch.tensor([0.0, 1.0]), torch.zeros(2, 8)
    sampler = tr.TokenSampler(tr.split(KEY), temperature=temperature)
    text = torch.cat(
        [torch.ones(2, 3).long(), continued(sampler, torch.ones(2, 3).long(), logits)], 1
    )
    sampler(text[:, :4], logits[:, :2])
    expected = torch.tensor([[1.0, 1.0], [1 / 8, 1 / 2]])
    torch.testing.assert_close(sampler.log_probs.exp(), expected)
    text[0, 0] = 7
    sampler(text[:, :5], logits[:, :4])
    expected = torch.tensor([[math.nan, math.nan, 1.0], [1 / 8, 1 / 2, 1 / 4]])
    torch.testing.assert_close(sampler.log_probs.exp(), expected, equal_nan=True)


def test_a_sampler_that_was_pickled_in_mid_text_goes_on():
    sampler = pickle.loads((ROOT / "tests/fixtures/sampler-0.2.0.pickle").read_bytes())
    twin, logits = tr.TokenSampler(tr.key([1, 2]), top_k=50), torch.zeros(2, 99)
    twin(torch.ones(2, 3).long(), logits)
    assert_same(*[each(torch.ones(2, 4).long(), logits) for each in (sampler, twin)])
    assert sampler.log_probs[:, 0].isnan().all()
    assert_same(sampler.log_probs[:, 1], twin.log_probs[:, 1])


@pytest.mark.filterwarnings("error")
def test_one_key_for_equal_prompts_is_warned_of():
    logits, prompts = torch.zeros(3, 9), torch.tensor([[1, 2], [3, 4], [1, 2]])
    continued(tr.TokenSampler(tr.split(KEY, 3)), prompts, logits)
    continued(tr.TokenSampler(KEY), prompts[:2], logits[:2])
    with pytest.warns(UserWarning, match=r"tr\.split"):
        continued(tr.TokenSampler(KEY), prompts, logits)
