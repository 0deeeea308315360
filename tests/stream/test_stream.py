"""The stream and keys, against known answers and an independent Philox."""

from fractions import Fraction

import numpy as np
import pytest
import reference
import torch
from helpers import KEY, assert_same, cpu_path

import torchrand as tr

# Random123's known answers: counter, key, block.
KNOWN = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]
# Unaligned, across a carry in the counter of words and of halfwords, and across the wrap.
OFFSETS = [0, 3, 2**34 - 1001, 2**35 - 1001, 2**63 - 5, 2**64 - 1001]


def unsigned(tensor):
    return tensor.cpu().numpy().view(f"u{tensor.element_size()}")


@pytest.mark.parametrize("known", KNOWN)
def test_the_reference_gives_the_known_answers(known):
    counter, key, block = ([int(word, 16) for word in text.split()] for text in known)
    assert reference.philox(counter, key).tolist() == block


def test_the_stream_is_std_philox4x32(device):
    assert tr.bits(10000, key=tr.key(20111115), device=device)[-1] == 1955073260
    first = unsigned(tr.bits(4, key=tr.key(0), device=device)).tolist()
    assert first == [int(word, 16) for word in KNOWN[0][2].split()]


@pytest.mark.parametrize("path", tr.info()["cpu_paths"])
@pytest.mark.parametrize("offset", OFFSETS)
def test_words_and_halfwords_are_as_specified(path, offset, device):
    seed, n = 0xFEDCBA9876543210, 5000
    options = {"size": n, "key": tr.key(seed, offset), "device": device}
    first, second = (reference.words(seed, offset, n, j) for j in (0, 1))
    with cpu_path(path):
        assert (unsigned(tr.bits(**options)) == first).all()
        assert (tr.uniform(**options).cpu().numpy() == (first >> 8) / 2**24).all()
        wide = tr.uniform(dtype=torch.float64, **options).cpu().numpy()
        assert (wide == (first << 21 | second >> 11) / 2**53).all()
        heads = tr.bernoulli(0.375, dtype=torch.bool, **options).cpu().numpy()
        assert (heads == (reference.halfwords(seed, offset, n) < 0.375 * 2**16)).all()


def test_a_tie_is_settled_by_further_words(device):
    n, p = 2_000_000, 0.3
    digits = reference.halfwords(5, 0, n) << 32 | reference.words(5, 0, n, 16)
    assert (digits >> 32 == int(p * 2**16)).sum() > 10
    heads = tr.bernoulli(p, n, dtype=torch.bool, key=tr.key(5), device=device)
    assert (heads.cpu().numpy() == (digits < int(Fraction(p) * 2**48))).all()


def test_derived_keys_are_as_specified(device):
    seed, offset = 2**64 - 3, 2**40 + 1
    key = tr.key(seed, offset, device=device)
    assert unsigned(tr.split(key, 70)).tolist() == [
        reference.child(seed, offset, i, 2) for i in range(70)
    ]
    for data in (0, 5, -1, 2**63):
        assert unsigned(tr.fold_in(key, data)).tolist() == reference.child(
            seed, offset, data % 2**64, 3
        )


def test_neighbouring_keys_share_no_children():
    parents = tr.key([[0], [1]], list(range(16)))
    children = torch.cat(
        [tr.split(parents, 16), tr.fold_in(parents, torch.arange(16)[:, None, None])]
    )
    assert children.shape == (32, 2, 16, 2)
    assert len(children[..., 0].unique()) == 32 * 32
    assert (children[..., 1] % 8 == 0).all()


def test_batched_derivation_is_row_by_row():
    keys = tr.key([1, 2, 3])
    assert_same(tr.split(keys, 4)[:, 1], tr.split(keys[1], 4))
    assert_same(
        tr.fold_in(keys, torch.tensor([7, 8, 9], dtype=torch.int32))[2], tr.fold_in(keys[2], 9)
    )
    assert tr.split(keys, 0).shape == (0, 3, 2)


def test_key_takes_every_kind_of_integer():
    assert tr.key(2**64 - 1, -(2**63)).tolist() == [-1, -(2**63)]
    assert tr.key([1, 2**63], 8).tolist() == [[1, 8], [-(2**63), 8]]
    assert tr.key(np.array([2**64 - 1], dtype=np.uint64), np.int32(4)).tolist() == [[-1, 4]]
    assert tr.key(torch.tensor([2**64 - 2], dtype=torch.uint64)).tolist() == [[-2, 0]]


def test_a_key_may_be_unsigned_or_strided():
    assert_same(tr.randn(9, key=KEY.view(torch.uint64)), tr.randn(9, key=KEY))
    keys = tr.split(KEY, 5)
    strided = keys.T.contiguous().T
    assert_same(tr.randn(5, 9, key=strided), tr.randn(5, 9, key=keys))
    assert_same(tr.randn(9, key=strided[3]), tr.randn(9, key=keys[3]))
