"""How the loader reads and collates items, and what they draw."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from data_sets import Images, Noisy, lengthen, mixing
from helpers import KEY, assert_same, enabled, everything
from loaders import RUN, WORKERS, loader, rows
from scipy import stats
from torch.utils._pytree import tree_leaves
from torch.utils.data import Subset, TensorDataset, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

import torchrand as tr

pytestmark = pytest.mark.filterwarnings("error:torchrand", "ignore:This DataLoader will create")


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_any_workers_and_blocks_around_the_loop(options):
    with tr.override(tr.Generator(0)):
        assert_same(rows(loader(2, Noisy(bad=5), worker_init_fn=lengthen, **options)), RUN)


@pytest.mark.parametrize("block", [partial(tr.per_sample, KEY, [1]), tr.override, tr.stock])
def test_the_global_generators_stay_and_no_block_reaches_an_item(block):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    with block():
        batches = [batch for batch, _ in loader()]
    assert states() == before
    assert_same(torch.cat(batches), RUN[:32, :6])


def test_under_enable_and_with_a_collator_that_mixes():
    with enabled():
        assert_same(rows(loader(2, num_workers=1)), RUN)
    with everything():
        assert_same(rows(loader(8)), rows(loader(2, num_workers=1)))
    mixed = partial(loader, collate_fn=mixing, per_sample_collate=False)
    assert_same(rows(mixed()), rows(mixed(num_workers=2)))
    with pytest.raises(ValueError, match=r"per_sample: randperm"):
        rows(loader(collate_fn=mixing))


@pytest.mark.parametrize("library", ["torchvision", "timm"])
def test_other_libraries_transforms(library):
    pytest.importorskip(library)
    if library == "timm":
        from timm.data import create_transform

        transform = create_transform(32, True, auto_augment="rand-m9", re_prob=0.5)
    else:
        from torchvision.transforms import v2

        transform = v2.Compose([v2.RandomResizedCrop(32), v2.RandAugment(), v2.PILToTensor()])

    def images(batch_size, **options):
        each = loader(batch_size, Images(transform), collate_fn=None, **options)
        return torch.cat([batch for _ in range(2) for batch, _ in each])

    expected = images(8)
    assert len(expected.unique(dim=0)) == 32
    for options in WORKERS[:2]:
        assert_same(images(2, **options), expected)


def test_the_three_generators_are_independent_and_uniform():
    items = torch.cat([batch for batch, _ in loader(500, Noisy(3000), global_batch_size=None)])
    assert items[:, 0].sort().values.tolist() == list(range(3000))
    assert (items.T.corrcoef() - torch.eye(6)).abs().max() < 0.08
    assert min(stats.kstest(column, "uniform").pvalue for column in items.T[1:]) > 1e-3


def test_seeded_puts_the_generators_back_even_inside_per_sample():
    def item(around):
        with around, tr.data.seeded(KEY):
            return Noisy()[0]

    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    expected, items = Noisy()[0], []
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    for around in contextlib.nullcontext(), tr.per_sample(KEY, [1]), tr.override(tr.Generator(1)):
        items.append(item(around))
    with pytest.raises(KeyError), tr.data.seeded(KEY):
        Noisy(bad=0)[0]
    assert_same(Noisy()[0], expected)
    assert len(torch.stack(items).unique(dim=0)) == 1
    with pytest.raises(ValueError, match="one key"):
        tr.data.seeded(tr.split(KEY))


def test_seeded_sets_the_states_as_documented():
    for_torch, for_python, for_numpy = tr.split(KEY, 3)

    def twister(key):
        words = tr.bits(624, key=key).numpy().view(np.uint32)
        (found := random.Random()).setstate((3, (*words.tolist(), 624), None))
        return found

    np.random.randn()  # which keeps a second normal for the next call
    with tr.data.seeded(KEY):
        assert torch.initial_seed() == int(for_torch[0]) % 2**64
        assert random.random() == random.Random(int(for_python[0]) % 2**64).random()
        assert np.random.get_state()[3] == 0 and np.random.rand() == twister(for_numpy).random()
        expected = twister(for_torch)
        assert torch.randint(2**16, (999,)).tolist() == [
            expected.getrandbits(32) % 2**16 for _ in range(999)
        ]


def test_keys_whose_seeds_share_32_bits_give_other_draws():
    """Among a million items, a hundred pairs do so for each library."""
    keys = tr.fold_in(KEY, torch.arange(300_000))
    for library, seeds in (1, tr.split(keys, 3)[0, :, 0]), (3, tr.split(keys, 3)[2, :, 0]):
        low, order = (seeds % 2**32).sort()
        twins = (low.diff() == 0).nonzero()
        assert len(twins) > 3
        for at in twins:
            drawn = []
            for key in keys[order[at : at + 2]]:
                with tr.data.seeded(key):
                    drawn.append(Noisy()[0][library])
            assert drawn[0] != drawn[1]


def test_numpys_generator_may_be_of_another_kind():
    before = np.random.get_bit_generator()
    try:
        np.random.set_bit_generator(np.random.PCG64(1))
        found = rows(loader(2))
        assert_same(found, rows(loader(8)))
        assert len(found[:, 3].unique()) == 64
        assert np.random.rand() == np.random.RandomState(np.random.PCG64(1)).rand()
    finally:
        np.random.set_bit_generator(before)


class Rare:
    """Only a few of its items draw, and from one generator."""

    def __init__(self, column):
        self.column = column

    def __len__(self):
        return 30

    def __getitem__(self, index):
        draw = (lambda: torch.rand(()).item(), random.random, np.random.rand)[self.column - 1]
        return draw() if index % 7 == 3 else 0.0


class Batched:
    def __init__(self, items):
        self.items, self.calls = items, []

    def __len__(self):
        return len(self.items)

    def __getitems__(self, indices):
        self.calls.append(len(indices))
        return [self.items[i] for i in indices]


@pytest.mark.parametrize("column", [1, 2, 3])
@pytest.mark.parametrize("wrap", [lambda x: x, Batched, lambda x: Subset(Batched(x), range(30))])
def test_items_that_seldom_draw_get_their_own_values(column, wrap):
    for batch_size in 1, 8:
        each = loader(batch_size, wrap(Rare(column)), collate_fn=None)
        found = torch.cat([batch for _ in range(2) for batch, _ in each])
        assert_same(found, RUN[:, column] * (RUN[:, 0] % 7 == 3))


class Padding(Batched):
    def __getitems__(self, indices):
        items = super().__getitems__(indices)
        return {"x": torch.nn.utils.rnn.pad_sequence(items, batch_first=True)}


def test_a_data_set_that_reads_whole_batches():
    dataset = Padding([torch.ones(i % 5 + 1) for i in range(32)])
    options = {"batch_size": 4, "shuffle": False, "collate_fn": dict}
    found = [batch for batch, _ in loader(dataset=dataset, **options)]
    assert dataset.calls == [4] * 8
    torch.testing.assert_close(found, list(torch.utils.data.DataLoader(dataset, **options)))
    with pytest.raises(TypeError, match=r"__getitems__ draws.* It gave a dict"):
        list(loader(dataset=Padding(Noisy())))


class Seeds:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return get_worker_info().seed if get_worker_info() else torch.initial_seed() % 2**63


def test_workers_have_fresh_seeds_and_items_their_own():
    def seeds(dataset=None, **options):
        options = {"global_batch_size": 2, "collate_fn": None, "num_workers": 2} | options
        each = loader(1, dataset or Seeds(), **options)
        return [int(batch) for _ in range(2) for batch, _ in each]

    runs = [seeds(rank=0, num_replicas=2), seeds(rank=1, num_replicas=2)]
    runs.append(seeds(rank=0, num_replicas=2, seed=4))
    assert len({seed for run in runs for seed in run}) == 12
    assert seeds(rank=0, num_replicas=2) == runs[0]
    subset = loader(4, Subset(Seeds(), range(4)), global_batch_size=4, collate_fn=None)
    assert next(iter(subset))[0].tolist() == seeds(num_workers=0)[:4]


class Interrupted(Noisy):
    """Has the main thread run in the middle of each batch."""

    def __init__(self):
        super().__init__()
        self.asked, self.answered = threading.Semaphore(0), threading.Semaphore(0)

    def __getitem__(self, index):
        self.asked.release()
        self.answered.acquire()
        return super().__getitem__(index)


@pytest.mark.parametrize("draw", [None, partial(torch.rand, 3), random.random, np.random.rand])
def test_a_second_thread_reads_rightly_or_raises(draw):
    dataset, counts = Interrupted(), itertools.cycle(range(7))
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(lambda: torch.cat([batch for batch, _ in loader(dataset=dataset)]))
        while not found.done():
            if dataset.asked.acquire(timeout=0.01):
                [draw() for _ in range(next(counts)) if draw]
                dataset.answered.release()
    if draw is None:
        assert_same(found.result(), RUN[:32, :6])
    else:
        assert "another thread drew" in str(found.exception())


@pytest.mark.parametrize(
    "draw", [random.random, np.random.rand, partial(torch.rand, 1, generator=torch.Generator())]
)
def test_a_collator_that_depends_on_the_batch_is_refused(draw):
    with pytest.raises((RuntimeError, ValueError), match="this was in collate_fn"):
        list(loader(collate_fn=lambda items: draw()))


def test_a_collator_takes_options():
    def views(items):
        return torch.rand(2 * len(items)).view(2, -1).T

    def run(batch_size, **options):
        return torch.cat([batch for batch, _ in loader(batch_size, collate_fn=views, **options)])

    stacked = {"per_sample_collate": {"layout": "stacked"}}
    assert_same(run(2, **stacked), run(8, **stacked))
    with pytest.raises(ValueError, match="as a dict in per_sample_collate"):
        run(2)


class Exhausted(Noisy):
    def __getitem__(self, index):
        return next(iter([]))


def test_what_would_go_wrong_in_silence():
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(loader(dataset=Exhausted()))
    with ThreadPoolExecutor(1) as pool, tr.data.seeded(KEY):
        assert "two threads" in str(pool.submit(list, loader()).exception())


@pytest.mark.parametrize("normals", [0, 1, 2])
@pytest.mark.parametrize("swaps", [False, True])
def test_numpy_is_put_back_with_its_spare_normal(normals, swaps):
    np.random.seed(7)
    expected = np.random.randn(normals + 3)[normals:]
    np.random.seed(7)
    np.random.randn(normals)
    with tr.data.seeded(KEY):
        np.random.randn()
        if swaps:
            np.random.set_bit_generator(np.random.PCG64(0))
    assert np.random.randn(3).tolist() == expected.tolist()


class JitteredTensor(torch.Tensor):
    def __getitem__(self, index):
        return torch.rand(())


class JitteredList(list):
    def __getitem__(self, index):
        return torch.rand(())


@pytest.mark.parametrize(
    "dataset",
    [
        JitteredList(range(8)),
        Subset(JitteredList(range(8)), range(8)),
        TensorDataset(torch.zeros(8).as_subclass(JitteredTensor)),
    ],
    ids=["a list", "a Subset", "a TensorDataset"],
)
def test_a_container_with_code_of_its_own_is_seeded(dataset):
    """Only torch's and Python's own containers are read with no seeds."""

    def epoch(size):
        batches = tr.data.DataLoader(dataset, size, seed=0, global_batch_size=4)
        return torch.cat([x if isinstance(x, torch.Tensor) else x[0] for x, _ in batches])

    assert_same(epoch(4), epoch(1))


class JitteredDict(dict):
    def __getitem__(self, name):
        return super().__getitem__(name) + torch.rand(())


def collate_with_noise(batch, collate_fn_map=None):
    return torch.tensor(batch) + torch.rand(len(batch))


@pytest.mark.parametrize("where", ["an item", "a nested item", "torch's table"])
def test_a_lists_collation_is_seeded_if_it_runs_the_users_code(where, monkeypatch):
    data = [JitteredDict(x=1.0)] * 4 if where == "an item" else [(1, [JitteredDict(x=1.0)])] * 4
    if where == "torch's table":
        data = [1.0] * 4
        monkeypatch.setitem(default_collate_fn_map, float, collate_with_noise)
    found = []
    for seed in 1, 2:
        before = torch.manual_seed(seed).get_state()
        last = tree_leaves(next(iter(tr.data.DataLoader(data, 4, seed=0)))[0])[-1]
        found.append(last.get("x") if isinstance(last, JitteredDict) else last)
        assert_same(torch.get_rng_state(), before)
    assert_same(*found)
    assert len(found[0].unique()) == 4


class ExhaustedItem(dict):
    def __getitem__(self, name):
        return next(iter([]))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stop_in_a_lists_collation_does_not_end_the_epoch(workers):
    with pytest.raises(RuntimeError, match="the batch of items"):
        list(tr.data.DataLoader([ExhaustedItem(x=1)] * 8, 4, seed=0, num_workers=workers))


def test_a_tensor_data_set_that_was_given_its_own_getitems():
    data = TensorDataset(torch.zeros(4))
    data.__getitems__ = lambda indices: [7] * len(indices)
    assert next(iter(tr.data.DataLoader(data, 2, seed=0)))[0].tolist() == [7, 7]
