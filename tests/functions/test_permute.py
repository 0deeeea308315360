"""permute gives some values of randperm."""

import pytest
import torch
from helpers import KEY, assert_same, peak_bytes

import torchrand as tr


@pytest.mark.parametrize("n", [1, 2, 255, 256, 257, 1000, 70_001])
@pytest.mark.parametrize("key", [KEY, tr.split(KEY, 6).view(2, 3, 2)], ids=["one", "batch"])
def test_it_indexes_randperm(n, key, device):
    whole, index = tr.randperm(n, key=key), tr.randint(-n, n, (40, 7), key=KEY).T
    for some in index, index[0, 0], index[:0], index.int(), torch.arange(n):
        assert_same(tr.permute(some.to(device), n, key=key), whole[..., some])
    assert_same(tr.permute([0, -1], n, key=key), whole[..., [0, -1]])
    assert_same(tr.permute(n - 1, n, key=key), whole[..., -1])


def test_a_huge_permutation_takes_the_memory_of_its_indices():
    n, index = 2**45 - 1, torch.arange(1000)
    assert peak_bytes(lambda: tr.permute(index, n, key=KEY)) < 50_000
    values = tr.permute(torch.cat([index, n - 1 - index]), n, key=KEY)
    assert (
        len(values.unique()) == 2000 and 0 <= values.min() < n / 100 and n * 0.99 < values.max() < n
    )


def test_as_an_operator_compiled_and_mapped(device):
    index, keys = torch.arange(-6, 6, device=device).view(3, 4), tr.split(KEY, 3)
    for n in 9, 999:
        expected = tr.permute(index, n, key=KEY)
        assert_same(torch.ops.torchrand.permute(index, KEY, n), expected)
        compiled = torch.compile(tr.permute, fullgraph=True, dynamic=True, backend="aot_eager")
        assert_same(compiled(index, n, key=KEY), expected)
        mapped = torch.func.vmap(lambda index, key, n=n: tr.permute(index, n, key=key), (0, None))
        assert_same(mapped(index, KEY), expected)
        by_key = torch.func.vmap(lambda key, n=n: tr.permute(index, n, key=key))(keys)
        assert_same(by_key, tr.permute(index, n, key=keys))
    torch.library.opcheck(torch.ops.torchrand._permute, (index, keys, 999))
    assert tr.permute(index.to("meta"), 9, key=KEY).shape == (3, 4)


@pytest.mark.parametrize(
    ("index", "n", "error"),
    [
        (5, 5, IndexError),
        ([0, -1001], 1000, ValueError),
        (0, 0, IndexError),
        (0, 2**45, ValueError),
        (0, -1, ValueError),
        (torch.zeros(1), 5, TypeError),
        (torch.ones(1, dtype=torch.bool), 5, TypeError),
    ],
)
def test_bad_arguments(index, n, error):
    with pytest.raises(error, match=r"torchrand\.permute"):
        tr.permute(index, n, key=KEY)
