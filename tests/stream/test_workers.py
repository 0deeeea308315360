"""DataLoader workers never repeat each other or the last epoch."""

import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import torchrand as tr
from torchrand._sources import generator


class Noise(Dataset):
    def __init__(self, how):
        self.how, self.generator = how, None if how == "default" else tr.Generator(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        own = self.generator
        if self.how == "folded":
            own = own.fold_in(index)
        elif self.how == "seeded":
            own = own.manual_seed(index)
        return tr.randint(2**62, (), generator=own)


def epochs(dataset, workers=2, **options):
    torch.manual_seed(1)
    loader = DataLoader(dataset, num_workers=workers, **options)
    return [int(x) for _ in range(2) for x in loader]


@pytest.mark.parametrize("how", ["default", "generator"])
@pytest.mark.parametrize("persistent", [False, True])
def test_nothing_repeats_and_the_run_does(how, persistent):
    drawn = epochs(Noise(how), persistent_workers=persistent)
    assert len(set(drawn)) == 8
    assert drawn == epochs(Noise(how), persistent_workers=persistent)


def test_spawned_workers_are_the_same():
    spawned = epochs(Noise("generator"), 1, multiprocessing_context="spawn")
    assert spawned == epochs(Noise("generator"), 1)


@pytest.mark.parametrize("how", ["folded", "seeded"])
def test_a_generator_that_is_seeded_in_the_worker_is_left_alone(how):
    assert epochs(Noise(how)) == epochs(Noise(how), workers=0)


def test_a_fork_while_another_thread_is_drawing():
    holding = threading.Event()

    def hold_the_lock_as_a_draw_does():
        with generator._lock:
            holding.set()
            time.sleep(0.5)

    expected = epochs(Noise("generator"))
    dataset, thread = Noise("generator"), threading.Thread(target=hold_the_lock_as_a_draw_does)
    thread.start()
    holding.wait()
    assert epochs(dataset, timeout=20) == expected
    thread.join()
