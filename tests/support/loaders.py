"""A loader of 30 noisy items in steps of 8, and the run that it gives. An epoch has 32 samples."""

import itertools

import pytest
import torch
from data_sets import Noisy, masking

import torchrand as tr

WORKERS = [
    {"num_workers": 1},
    {"num_workers": 2, "persistent_workers": True},
    pytest.param(
        {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"},
        marks=pytest.mark.slow,
    ),
]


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
