"""DataLoader workers never repeat each other or the last epoch."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import torchrand as tr


class Noise(Dataset):
    def __init__(self, how):
        self.how, self.generator = how, None if how == "default" else tr.Generator(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        generator = self.generator
        if self.how == "folded":
            generator = generator.fold_in(index)
        elif self.how == "seeded":
            generator = generator.manual_seed(index)
        return tr.randint(2**62, (), generator=generator)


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
    assert epochs(Noise("generator"), multiprocessing_context="spawn") == epochs(Noise("generator"))


@pytest.mark.parametrize("how", ["folded", "seeded"])
def test_a_generator_that_is_seeded_in_the_worker_is_left_alone(how):
    assert epochs(Noise(how)) == epochs(Noise(how), workers=0)
