"""Data sets that a spawned worker can import."""

import random

import numpy as np
import torch


class Noisy(torch.utils.data.Dataset):
    """Each item has its index, and a draw from each of the three global generators."""

    def __init__(self, length=30, bad=None):
        self.length, self.bad = length, bad

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == self.bad:
            raise KeyError("a bad item")
        drawn = [index, torch.rand(()).item(), random.random(), np.random.rand()]
        return torch.tensor(drawn, dtype=torch.float64)


def masking(items):
    batch = torch.stack(items)
    return torch.cat([batch, torch.rand(len(items), 2, dtype=batch.dtype)], 1)


def mixing(items):
    return torch.stack(items)[torch.randperm(len(items))] * random.random()


def lengthen(worker):
    info = torch.utils.data.get_worker_info()
    assert type(info.dataset) is Noisy and info.id == worker
    info.dataset.bad = None


class Images(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 12

    def __getitem__(self, index):
        from PIL import Image

        pixels = np.random.default_rng(index).integers(256, size=(40, 40, 3), dtype=np.uint8)
        return self.transform(Image.fromarray(pixels))
