"""The loader's order, items and state. test_runs.py has whole runs."""

import contextlib
import itertools
import json
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from data_sets import Images, Noisy, lengthen, masking, mixing
from frozen_cases import FIXTURES, digest
from helpers import KEY, assert_same, enabled, everything
from scipy import stats

import torchrand as tr

pytestmark = pytest.mark.filterwarnings("error:torchrand", "ignore:This DataLoader will create")


def loader(batch_size=4, dataset=None, **options):
    options = {"seed": 3, "global_batch_size": 8, "collate_fn": masking} | options
    return tr.data.DataLoader(Noisy() if dataset is None else dataset, batch_size, **options)


def rows(*ranks, epochs=2):
    """What the ranks read, in the run's order, with a mask that the model draws."""
    found = []
    for _ in range(epochs):
        for batch, samples in itertools.chain(*zip(*ranks, strict=True)):
            with samples:
                found.append(torch.cat([batch, torch.rand(len(batch), 1, dtype=batch.dtype)], 1))
    return torch.cat(found)


RUN = rows(loader())


@pytest.mark.parametrize(("batch_size", "ranks"), [(8, 1), (1, 1), (2, 2), (1, 8)])
def test_any_batch_size_and_ranks_give_one_run(batch_size, ranks):
    loaders = [loader(batch_size, rank=rank, num_replicas=ranks) for rank in range(ranks)]
    assert_same(rows(*loaders), RUN)
    assert len(loaders[0]) == 24 // (batch_size * ranks) == 3 * loaders[0].batches_per_step
    assert all(each.state_dict() == loaders[0].state_dict() for each in loaders)


def test_the_order_and_the_keys_are_as_documented():
    def key(purpose, number):
        return tr.fold_in(tr.key(3), 4 * number + purpose)

    for at, row in enumerate(RUN):
        epoch, step, index = at // 24, at // 8, int(row[0])
        assert index == tr.randperm(30, key=key(0, epoch))[at % 24]
        with tr.data.seeded(tr.fold_in(key(1, epoch), index)):
            assert_same(row[:4], Noisy()[index])
        for purpose, drawn in (2, row[4:6]), (3, row[6:]):
            with tr.per_sample(key(purpose, step), [index]):
                assert_same(torch.rand(1, len(drawn), dtype=drawn.dtype)[0], drawn)


def test_the_released_run_and_state():
    stored = json.loads((FIXTURES / "loader-format-1.json").read_text())
    assert digest(RUN) == stored["run"]
    resumed = loader(2)
    resumed.load_state_dict(stored["state"])
    assert resumed.state_dict() == stored["state"]
    assert_same(rows(resumed, epochs=1), RUN[36:])


def test_samples_say_where_they_are():
    seen = [samples for each in [loader(shuffle=False)] * 2 for _, samples in each]
    assert [s.indices for s in seen] == torch.arange(24).repeat(2).view(-1, 4).tolist()
    expected = [(i // 6, i // 2, i % 2 == 1) for i in range(12)]
    assert [(s.epoch, s.step, s.ends_step) for s in seen] == expected
    copy = pickle.loads(pickle.dumps(seen[7]))
    assert repr(copy) == repr(seen[7]) and torch.equal(copy.key, seen[7].key)
    assert torch.utils.data._utils.pin_memory.pin_memory([copy])[0] is copy


def test_a_compiled_model_is_compiled_once():
    model = torch.nn.Dropout()
    compiled = torch.compile(lambda x: model(x), fullgraph=True, backend="aot_eager")
    for i, (batch, samples) in enumerate(loader()):
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"), samples:
            actual = compiled(batch)
        with samples:
            assert_same(actual, model(batch))


WORKERS = [
    {"num_workers": 1},
    {"num_workers": 2, "persistent_workers": True},
    pytest.param(
        {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"},
        marks=pytest.mark.slow,
    ),
]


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
    assert_same(torch.cat(batches), RUN[:24, :6])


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
    assert len(expected.unique(dim=0)) == 16
    for options in WORKERS[:2]:
        assert_same(images(2, **options), expected)


def test_the_three_generators_are_independent_and_uniform():
    items = torch.cat([batch for batch, _ in loader(500, Noisy(3000), global_batch_size=None)])
    assert items[:, 0].sort().values.tolist() == list(range(3000))
    assert (items.T.corrcoef() - torch.eye(6)).abs().max() < 0.08
    assert min(stats.kstest(column, "uniform").pvalue for column in items.T[1:]) > 1e-3


@pytest.mark.parametrize("options", [{}, WORKERS[1]], ids=str)
def test_the_state_names_the_next_batch_that_was_not_handed_out(options):
    def first(each):
        return next(iter(each))[0]

    each = loader(dataset=Noisy(bad=int(RUN[13, 0])), **options)
    first(each)
    assert_same(first(each), RUN[4:8, :6])
    with pytest.raises(KeyError, match="a bad item"):
        list(each)
    resumed = loader(2, **options)
    resumed.load_state_dict(each.state_dict())
    assert_same(rows(resumed), RUN[12:])

    loop = iter(resumed)
    next(loop), resumed.seek(1)
    assert_same(next(loop)[0], RUN[8:10, :6])
    assert_same(first(resumed), RUN[10:12, :6])
    assert_same(torch.cat([batch for batch, _ in loop]), RUN[12:24, :6])


def test_set_epoch_moves_only_a_new_loader():
    each = loader()
    each.sampler.set_epoch(1), each.sampler.set_epoch(5)
    assert list(each.sampler) == RUN[24:, 0].tolist()
    assert_same(rows(each, epochs=1), RUN[24:])


def test_a_huge_data_set():
    each = tr.data.DataLoader(range(10**10), 4, seed=-1)
    each.seek(10**12 + 5)
    batch, samples = next(iter(each))
    assert batch.tolist() == samples.indices and (samples.epoch, samples.step) == (400, 10**12 + 5)


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:'set_vital'")
def test_torchdata_and_distributed_checkpoints_save_it(tmp_path):
    nodes = pytest.importorskip("torchdata.nodes")
    import torch.distributed.checkpoint as dcp

    each = loader()
    node = nodes.Loader(nodes.IterableWrapper(each))
    list(itertools.islice(node, 2))
    dcp.save({"loader": each}, checkpoint_id=tmp_path)
    resumed = nodes.Loader(nodes.IterableWrapper(loader(8)))
    resumed.load_state_dict(node.state_dict())
    assert_same(rows(resumed), RUN[8:])
    dcp.load({"loader": (resumed := loader(1))}, checkpoint_id=tmp_path)
    assert_same(rows(resumed), RUN[8:])


class Exhausted(Noisy):
    def __getitem__(self, index):
        return next(iter([]))


class Stream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 30

    def __iter__(self):
        return iter(range(30))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dataset": Stream()}, "iterable"),
        ({"dataset": iter([])}, "iterable"),
        ({"batch_size": 3}, "multiple of"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": None}, "batch_size"),
        ({"global_batch_size": 32}, "length, 30"),
        ({"num_replicas": 4, "rank": 0}, r"4 \* 4"),
        ({"num_replicas": 2}, "rank"),
        ({"num_replicas": 2, "rank": 2}, "rank"),
        ({"seed": 0.5}, "seed"),
        ({"sampler": range(30)}, "sampler"),
        ({"batch_sampler": [[0]]}, "batch_sampler"),
        ({"generator": torch.Generator()}, "generator"),
        ({"in_order": False}, "in_order"),
        ({"drop_last": False}, "drop_last"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises((TypeError, ValueError), match=f"torchrand.data.DataLoader.*{words}"):
        loader(**options)


@pytest.mark.parametrize(
    "change",
    [
        *({name: 16} for name in ("format", "seed", "length", "global_batch_size", "offset", "x")),
        *({"shuffle": 0}, {"step": -1}, {"offset": 2}),
    ],
    ids=str,
)
def test_a_state_that_does_not_fit_changes_nothing(change):
    each = loader()
    each.seek(2)
    state = each.state_dict()
    with pytest.raises(ValueError, match=r"torchrand\.data\.DataLoader"):
        each.load_state_dict(state | {"step": 1} | change)
    assert each.state_dict() == state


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


def test_what_would_go_wrong_in_silence():
    with pytest.warns(UserWarning, match="collate_fn draws from Python's random"):
        list(loader(collate_fn=lambda items: [random.random() for _ in items]))
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(loader(dataset=Exhausted()))
    with ThreadPoolExecutor(1) as pool, tr.data.seeded(KEY):
        assert "two threads" in str(pool.submit(list, loader()).exception())
