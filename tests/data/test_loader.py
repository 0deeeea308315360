"""The loader's order, arguments and state. test_runs.py has whole runs."""

import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from data_sets import Noisy
from frozen_cases import FIXTURES, digest
from helpers import assert_same
from loaders import RUN, loader, rows

import torchrand as tr

pytestmark = pytest.mark.filterwarnings("error:torchrand")


@pytest.mark.parametrize(("batch_size", "ranks"), [(8, 1), (1, 1), (2, 2), (1, 8)])
def test_any_batch_size_and_ranks_give_one_run(batch_size, ranks):
    loaders = [loader(batch_size, rank=rank, num_replicas=ranks) for rank in range(ranks)]
    assert_same(rows(*loaders), RUN)
    assert len(loaders[0]) == 32 // (batch_size * ranks) == 4 * loaders[0].batches_per_step
    assert all(each.state_dict() == loaders[0].state_dict() for each in loaders)


def test_the_order_and_the_keys_are_as_documented():
    def key(purpose, number):
        return tr.fold_in(tr.key(3), 4 * number + purpose)

    for at, row in enumerate(RUN):
        epoch, step, index = at // 32, at // 8, int(row[0])
        repeats, place = divmod(at % 32, 30)
        assert index == tr.randperm(30, key=key(0, epoch))[place]
        with tr.data.seeded(tr.fold_in(key(1, epoch), id := index + 30 * repeats)):
            assert_same(row[:4], Noisy()[index])
        for purpose, drawn in (2, row[4:6]), (3, row[6:]):
            with tr.per_sample(key(purpose, step), [id]):
                assert_same(torch.rand(1, len(drawn), dtype=drawn.dtype)[0], drawn)


@pytest.mark.parametrize("drop_last", [None, False, True])
def test_a_state_of_format_1_resumes_the_released_run(drop_last):
    stored = json.loads((FIXTURES / "loader-format-1.json").read_text())
    run = rows(loader(drop_last=True))
    assert digest(run) == stored["run"]
    resumed = loader(2, drop_last=drop_last)
    resumed.load_state_dict(stored["state"])
    assert resumed.state_dict() == stored["state"] and resumed.drop_last and len(resumed) == 12
    assert_same(rows(resumed, epochs=1), run[36:])


def test_the_run_and_state_of_format_2():
    stored = json.loads((FIXTURES / "loader-format-2.json").read_text())
    assert digest(RUN) == stored["run"]
    resumed = loader(2)
    resumed.load_state_dict(stored["state"])
    assert resumed.state_dict() == stored["state"]
    assert_same(rows(resumed, epochs=1), RUN[44:])
    with pytest.raises(ValueError, match="drop_last must be False"):
        loader(drop_last=True).load_state_dict(stored["state"])


@pytest.mark.parametrize(("length", "size"), [(1000, 128), (10, 4), (3, 8), (2500, 2048), (8, 8)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_is_filled_as_a_distributed_sampler_fills_it(length, size, shuffle):
    each = tr.data.DataLoader(range(length), size, seed=0, shuffle=shuffle, drop_last=False)
    seen = [samples for _, samples in each]
    indices, ids = ([x for s in seen for x in getattr(s, name)] for name in ("indices", "ids"))
    peers = [
        torch.utils.data.DistributedSampler(range(length), size, r, False) for r in range(size)
    ]
    assert indices == [indices[at] for step in zip(*peers, strict=True) for at in step]
    assert sorted(indices[:length]) == list(range(length)) and ids[:length] == indices[:length]
    assert len(set(ids)) == len(ids) == each.steps_per_epoch * size


def test_an_item_that_comes_twice_has_other_draws():
    first, again = RUN[:2], RUN[30:32]
    assert_same(first[:, 0], again[:, 0])
    assert (first[:, 1:] != again[:, 1:]).all()


def test_the_sampler_is_a_distributed_sampler():
    sampler = loader(2, rank=1, num_replicas=2).sampler
    sampler.set_epoch(np.int64(1))
    assert (sampler.rank, sampler.num_replicas, sampler.epoch) == (1, 2, 1)
    assert (len(sampler), sampler.num_samples, sampler.total_size) == (16, 16, 32)
    assert list(sampler) == RUN[32:, 0].view(-1, 2, 2)[:, 1].flatten().tolist()
    for epoch in -1, 0.5, "1":
        with pytest.raises((TypeError, ValueError), match="set_epoch: epoch"):
            sampler.set_epoch(epoch)


def test_samples_say_where_they_are():
    seen = [samples for each in [loader(shuffle=False, drop_last=True)] * 2 for _, samples in each]
    assert [s.indices for s in seen] == torch.arange(24).repeat(2).view(-1, 4).tolist()
    expected = [(i // 6, i // 2, i % 2 == 1) for i in range(12)]
    assert [(s.epoch, s.step, s.ends_step) for s in seen] == expected
    copy = pickle.loads(pickle.dumps(seen[7]))
    assert repr(copy) == repr(seen[7]) and torch.equal(copy.key, seen[7].key)
    assert torch.utils.data._utils.pin_memory.pin_memory([copy])[0] is copy


def test_the_blocks_of_one_batch_count_their_draws_together():
    *_, (_, samples) = loader()
    copy = pickle.loads(pickle.dumps(samples))
    with samples:
        found = [torch.rand(4, 3)]
    with samples.block(dim=1):
        found.append(torch.rand(3, 4).T)
    with samples.block(lengths=[3] * 4):
        found.append(torch.rand(1, 12).view(4, 3))
    with samples:
        found.append(torch.rand(4, 3))
    for block in tr.per_sample(samples.key, samples.ids), copy:
        with block:
            assert_same(torch.stack([torch.rand(4, 3) for _ in found]), torch.stack(found))
    with pytest.raises(ValueError, match=r"Samples\.block: layout"):
        samples.block(layout="packed")


def test_a_compiled_model_is_compiled_once():
    model = torch.nn.Dropout()
    compiled = torch.compile(lambda x: model(x), fullgraph=True, backend="aot_eager")
    for i, (batch, samples) in enumerate(loader()):
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"), samples:
            actual = compiled(batch)
        with tr.per_sample(samples.key, samples.ids):
            assert_same(actual, model(batch))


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
        ({"global_batch_size": 32, "drop_last": True}, "length, 30"),
        ({"dataset": range(2**45)}, "dataset must have"),
        ({"dataset": []}, "dataset must have"),
        ({"shuffle": False}, "EvalLoader.*drop_last=False"),
        ({"per_sample_collate": "adjacent"}, "per_sample_collate"),
        ({"num_replicas": 4, "rank": 0}, r"4 \* 4"),
        ({"num_replicas": 2}, "rank"),
        ({"num_replicas": 2, "rank": 2}, "rank"),
        ({"seed": 0.5}, "seed"),
        ({"sampler": range(30)}, "sampler"),
        ({"batch_sampler": [[0]]}, "batch_sampler"),
        ({"generator": torch.Generator()}, "generator"),
        ({"in_order": False}, "in_order"),
        ({"drop_last": "no"}, "drop_last"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises((TypeError, ValueError), match=f"torchrand.data.DataLoader.*{words}"):
        loader(**options)


@pytest.mark.parametrize(
    "change",
    [
        *({name: 16} for name in ("format", "seed", "length", "global_batch_size", "offset", "x")),
        *({"shuffle": 0}, {"step": -1}, {"offset": 2}, {"format": 1, "offset": 2}),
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


@pytest.mark.parametrize("name", ["format", "seed", "length", "shuffle", "step", "offset"])
def test_a_state_whose_number_has_become_a_text(name):
    state = loader().state_dict()
    with pytest.raises((TypeError, ValueError), match=rf"{name}.* got (str|'2')"):
        loader().load_state_dict(state | {name: str(state[name])})
