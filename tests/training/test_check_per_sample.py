"""check_per_sample names the draw or the result that depends on the batch, and passes the rest."""

import dataclasses
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import KEY
from torch import nn

import torchrand as tr

pytestmark = pytest.mark.filterwarnings("ignore:.*no draw in this block had a batch axis")
IDS, LENGTHS = [0, 1, 2, 3], [1, 3, 2, 4]
TEXTS, OTHERS = tr.randn(2, 4, 4, 8, key=KEY)
LAYER = nn.TransformerEncoderLayer(8, 2, 16)
ADJACENT, STACKED, FLAT = {"layout": "adjacent"}, {"layout": "stacked"}, {"lengths": LENGTHS}
Result = dataclasses.make_dataclass("Result", ["scores"])


def sequence_first(ids):
    return LAYER(TEXTS[ids].transpose(0, 1))


def pairs(ids):
    chosen, rejected = F.dropout(torch.cat([TEXTS[ids], OTHERS[ids]]), 0.01).chunk(2)
    return chosen - rejected


def windows(ids):
    return F.dropout(TEXTS[ids].flatten(0, 1))


def tokens(ids, texts=TEXTS):
    return torch.cat([texts[i, : LENGTHS[i]] for i in ids])[None]


def attention(ids, is_masked=True):
    x, own = tokens(ids)[None], torch.block_diag(*[torch.ones([LENGTHS[i]] * 2) for i in ids])
    return F.scaled_dot_product_attention(x, x, x, own.bool() if is_masked else None, 0.3)


def test_sound_draws_pass_and_the_record_shows_the_shared():
    def function(ids):
        sequence_first(ids), torch.rand(())
        tr.rand(len(ids), 3, key=tr.fold_in(KEY, ids))
        with tr.stock():
            torch.rand(len(ids) + 1), tr.rand(len(ids) + 1)

    for ids in IDS, torch.arange(4), [2, 1], range(1):
        found = tr.check_per_sample(function, ids, dim=1)
        assert len(found) == 8 and found[4].key.shape == (2,) and not found[6].served


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (pairs, STACKED),
        (windows, ADJACENT),
        (lambda ids: F.dropout(tokens(ids)), FLAT),
        (lambda ids: F.dropout(F.pad(tokens(ids)[0], (0, 0, 0, 3))), FLAT),
        (
            lambda ids: F.dropout(torch.cat([tokens(ids), tokens(ids, OTHERS)], 1)),
            {"lengths": LENGTHS * 2, **STACKED},
        ),
        (attention, FLAT),
        (
            lambda ids: LAYER(torch.cat([TEXTS[ids], OTHERS[ids]]).transpose(0, 1)),
            STACKED | {"dim": 1},
        ),
        (lambda ids: TEXTS[ids] * F.dropout(torch.ones(5, 8)).sum(0), {"shared": True}),
        (
            lambda ids: {"loss": (y := F.dropout(TEXTS[ids])).mean(), "y": (y.mT, [*y]), "x": "a"},
            {},
        ),
        (lambda ids: sequence_first(ids).bfloat16().mean(0), {"dim": 1}),
        (lambda ids: Result(F.dropout(TEXTS[ids]).numpy()), {}),
        (lambda ids: tr.categorical(TEXTS[ids]), {}),
        (lambda ids: torch.randn(len(ids), 3, dtype=torch.cfloat), {}),
        (torch.compile(lambda ids: F.dropout(TEXTS[ids]), backend="eager"), {}),
    ],
)
def test_the_right_options_pass(function, options):
    assert len(tr.check_per_sample(function, IDS, **options)) > 0


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (sequence_first, {}, r"dropout at .*check_per_sample\.py:\d+.* \(4, 3, 8\).*dim=1"),
        (pairs, {}, 'layout="adjacent" if .* layout="stacked" if'),
        (pairs, ADJACENT, r'dropout at .* needs layout="stacked"'),
        (windows, STACKED, r'dropout at .* needs layout="adjacent"'),
        (lambda ids: F.dropout(tokens(ids)), {}, "lengths if"),
        (lambda ids: F.dropout(tokens(ids)), {"shared": True}, "not the sample's own"),
        (lambda ids: F.dropout(tokens(ids)), {"lengths": [1, 2, 2, 3]}, "lengths are not"),
        (lambda ids: attention(ids, False), FLAT, "attention at .* depends on the batch"),
        (lambda ids: F.dropout(torch.ones(12, len(ids))), ADJACENT, r"\(12, 4\).*\(12, 3\)"),
        (lambda ids: F.dropout(TEXTS[ids] - TEXTS[ids].mean(0)), {}, "input depends"),
        (lambda ids: F.batch_norm(F.dropout(TEXTS[ids]), None, None, training=True), {}, "result"),
        (lambda ids: {"a": [TEXTS[ids], TEXTS[ids].roll(1, 0)]}, {}, r"result\['a'\]\[1\]"),
        (lambda ids: [x * len(ids) for x in TEXTS[ids]], {}, r"result\[3\]"),
        (lambda ids: Result(TEXTS[ids].roll(1, 0).numpy()), {}, r"result\.scores"),
        (lambda ids: TEXTS[ids].cumsum(0).sum(), {}, "result"),
        (lambda ids: torch.rand(2 * len(ids)).chunk(2), ADJACENT, "another layout"),
        (lambda ids: [torch.rand(len(ids)) for i in ids if i == 0], {}, "how many draws"),
        (lambda ids: (torch.rand if 0 in ids else torch.randn)(len(ids)), {}, "which draws"),
        (lambda ids: tr.rand(len(ids), key=KEY), {}, r"rand at .*check_per_sample\.py"),
        (lambda ids: torch.rand(len(ids), generator=torch.Generator()), {}, "names a generator"),
        (lambda ids: random.random(), {}, "Python's random"),
        (lambda ids: np.random.rand(), {}, "NumPy's"),
    ],
)
def test_what_depends_on_the_batch_is_named(function, options, words):
    with pytest.raises(ValueError, match=f"check_per_sample: .*{words}"):
        tr.check_per_sample(function, IDS, **options)


@pytest.mark.parametrize(
    ("function", "ids", "options"),
    [(None, IDS, {}), (len, [], {}), (len, 3, {}), (len, [0.5], {}), (len, IDS, {"lengths": [1]})],
)
def test_bad_arguments(function, ids, options):
    with pytest.raises((TypeError, ValueError), match="check_per_sample"):
        tr.check_per_sample(function, ids, **options)


def test_a_result_that_cannot_be_compared_does_not_pass():
    with pytest.raises(TypeError, match="result must be None, a tensor"):
        tr.check_per_sample(lambda ids: torch.distributions.Normal(TEXTS[ids], 1), IDS)
