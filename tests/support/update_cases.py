"""Lists for the updates, and runs of each whose results are one tensor."""

import itertools

import torch
from helpers import KEY

import torchrand as tr


def mixed_tensors(device="cpu", dtypes=(torch.bfloat16, torch.float32, torch.float64)):
    """Every dtype in every kind of layout, with sizes that end inside a tile or a group."""
    tensors, seeds = [], itertools.count()
    for dtype in dtypes:

        def new(*shape, dtype=dtype):
            return tr.randn(shape, key=tr.key(next(seeds)), dtype=dtype).to(device)

        tensors += [new(), new(0, 3), new(5), new(20_011), new(64, 32), new(67, 45).T]
        tensors += [new(3, 5, 4, 7).contiguous(memory_format=torch.channels_last), new(999)[1:]]
        tensors += [new(9, 50)[:, 3:40:2], new(7, 1)]
    return tensors


def copy_of(x):
    """With the same strides and alignment."""
    storage = torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage().clone())
    return storage.as_strided(x.shape, x.stride(), x.storage_offset())


def joined(tensors):
    return torch.cat([x.detach().flatten().double().cpu() for x in tensors])


def windows(tensors, sharded):
    shapes = [n + 5 for x in tensors for n in x.shape]
    return (shapes, [3] * len(shapes)) if sharded else ()


def with_noise(tensors, sharded=False):
    tensors = [*map(copy_of, tensors), *[x.half() for x in tensors[1:]]]
    scales = torch.tensor([0.5, -0.01])
    noise = tr.split(KEY), scales, None, True, *windows(tensors, sharded)
    torch.ops.torchrand.add_noise_(tensors, *noise)
    return joined(tensors)


def after_steps(tensors, sharded=False, steps=2):
    weights, counts = [*map(copy_of, tensors)], [torch.zeros(()) for _ in tensors]
    means, squares = ([torch.zeros_like(x) for x in weights] for _ in range(2))
    for _ in range(steps):
        numbers = [*range(len(weights))], 3, 0.01, 0.9, 0.99, 1e-8, 0.1, False
        lists = weights, [*map(copy_of, tensors)], means, squares, counts
        torch.ops.torchrand.adamw_(*lists, *numbers, *windows(weights, sharded))
    return joined(weights + means + squares)


def blended(tensors, sharded=False):
    tensors = [*tensors, *[x.half() for x in tensors[1:]]]
    targets, ys = [*map(copy_of, tensors)], [x * 3 + 1 for x in tensors]
    for xs, *numbers in (
        (targets, 1.0, 0.01, True),
        (ys, 0.9, -0.3, False),
        (targets, 0.7, 0.0, False),
    ):
        settings = [*range(len(targets))], 3, *numbers, "blend_", *windows(targets, sharded)
        torch.ops.torchrand.blend_(targets, xs, ys, *settings)
    return joined(targets)
