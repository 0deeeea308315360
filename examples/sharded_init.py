"""Initialises an FSDP2 model from the meta device, each rank drawing only its own shard.

Run it as `torchrun --nproc-per-node 4 examples/sharded_init.py`.
"""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import torchrand as tr


def build(mesh: DeviceMesh | None) -> nn.Module:
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(1001, 256), nn.Linear(256, 510), nn.Linear(510, 10))
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    model.to_empty(device="cpu")
    # The same seed on every rank: together they make one draw.
    with tr.override(tr.Generator(2026)):
        for layer in model:
            assert isinstance(layer, nn.Embedding | nn.Linear)
            layer.reset_parameters()
    return model


def main() -> None:
    dist.init_process_group("gloo")
    sharded, whole = build(init_device_mesh("cpu", (dist.get_world_size(),))), build(None)
    for (name, weight), expected in zip(
        sharded.named_parameters(), whole.parameters(), strict=True
    ):
        assert isinstance(weight, DTensor)
        if not torch.equal(weight.full_tensor(), expected):
            raise SystemExit(f"{name} differs from the one-process draw")
        if dist.get_rank() == 0:
            print(f"{name}: rank 0 drew {tuple(weight.to_local().shape)} of {tuple(weight.shape)}")
    if dist.get_rank() == 0:
        print(
            f"The shards of {dist.get_world_size()} ranks equal the one-process draw, bit for bit."
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
