"""A program for earlier releases. `make package-check` runs it on each, and then on this version.

With `store FILE` it saves a run that is under way, and what that run draws next. With
`resume FILE` it opens those objects and must draw the same.
"""

from __future__ import annotations

import copy
import io
import itertools
import random
import sys
from typing import Any

import torch
from torch import Tensor, nn

import torchrand as tr

SHAPE = 300, 200


class Noisy(nn.Module):
    def forward(self, x: Tensor, key: Tensor) -> Tensor:
        return tr.dropout(x, 0.25, key=key) + tr.normal(size=x.shape, key=tr.fold_in(key, 1))


class OfSamples(nn.Module):
    def forward(self, x: Tensor, key: Tensor) -> Tensor:
        with tr.per_sample(key, torch.arange(len(x))):
            return tr.dropout(tr.dropout(x))


class Augmented(torch.utils.data.Dataset[Tensor]):
    def __len__(self) -> int:
        return 30  # which leaves a remainder in each epoch

    def __getitem__(self, index: int) -> Tensor:
        return index + torch.rand(5) + random.random()


def _loader() -> Any:
    return tr.data.DataLoader(Augmented(), 4, seed=3, global_batch_size=8)


def _step(optimiser: torch.optim.Optimizer) -> Tensor:
    (weight,) = optimiser.param_groups[0]["params"]
    weight.grad = tr.randn_like(weight, key=tr.key(1))
    optimiser.step()
    return weight.detach().clone()


def _exported(module: nn.Module) -> bytes:
    stored = io.BytesIO()
    torch.export.save(torch.export.export(module, (torch.ones(SHAPE), tr.key(0))), stored)
    return stored.getvalue()


def _since_0_2_0() -> dict[str, Any]:
    return {
        "block": tr.per_sample(tr.key(5), range(SHAPE[0])),
        "sampler": tr.TokenSampler(tr.key(range(SHAPE[0])), top_p=0.9),
        "exported block": _exported(OfSamples()),
    }


def _since_0_3_0() -> dict[str, Any]:
    loader, weight = _loader(), torch.ones(SHAPE, dtype=torch.bfloat16, requires_grad=True)
    loader.seek(2)
    optimiser = tr.optim.AdamW([weight], seed=9)
    with tr.record() as draws:
        tr.dropout(tr.randn(SHAPE, key=tr.key(2)), key=tr.key(2))
    return {
        "weight": _step(optimiser),
        "optimiser": optimiser,
        "optimiser's state": copy.deepcopy(optimiser.state_dict()),
        "loader": loader,
        "loader's state": loader.state_dict(),
        "record": draws,
    }


def _go_on_training(run: dict[str, Any]) -> dict[str, Tensor]:
    loader, optimiser = _loader(), tr.optim.AdamW([run["weight"].requires_grad_()])
    loader.load_state_dict(run["loader's state"])
    optimiser.load_state_dict(run["optimiser's state"])
    drawn = {"optimiser": _step(run["optimiser"]), "optimiser's state": _step(optimiser)}
    for name, each in ("loader", run["loader"]), ("loader's state", loader):
        batches = []
        for batch, samples in itertools.chain(each, each):
            with samples:
                batches.append(tr.dropout(batch))
        drawn[name] = torch.cat(batches)
    tr.add_noise_([noisy := torch.ones(SHAPE)], 0.1, key=run["keys"][0])
    listed = (
        [(x.function, x.place, tuple(x.shape)) for x in run["record"]],
        run["record"].overlaps(),
    )
    return {**drawn, "noise": noisy, "record": torch.tensor([*repr(listed).encode()])}


def begin() -> dict[str, Any]:
    generator = tr.Generator(2**64 - 5)
    layers = [getattr(tr.nn, name)(0.125, generator=generator) for name in tr.nn.__all__]
    model = nn.Sequential(*layers, nn.Dropout(0.125))
    tr.patch(model, generator)
    model(torch.ones(4, 3, 2))
    return {
        "keys": tr.split(tr.key(7, 2**40), SHAPE[0]),
        "generator": generator,
        "state": generator.get_state(),
        "model": model,
        "exported": _exported(Noisy()),
        **(_since_0_2_0() if hasattr(tr, "per_sample") else {}),
        **(_since_0_3_0() if hasattr(tr, "data") else {}),
    }


def go_on(run: dict[str, Any]) -> dict[str, Tensor]:
    keys, resumed = run["keys"], tr.Generator().set_state(run["state"])
    x = tr.uniform(1, 2, SHAPE, key=keys)
    drawn = {"model": run["model"](x.view(-1, 20, 10))}
    for name in run.keys() & {"exported", "exported block"}:
        drawn[name] = torch.export.load(io.BytesIO(run[name])).module()(x, keys[0])
    if "block" in run:
        with run["block"]:
            drawn["block"] = torch.randn_like(x) + tr.dropout(x)
        drawn["tokens"] = run["sampler"](x.long(), x)
    one = "exponential", "poisson", "gamma", "dirichlet", "gumbel_softmax", "categorical", "shuffle"
    two = "normal", "log_normal", "trunc_normal", "cauchy", "laplace", "gumbel", "beta", "merge"
    for name in (*one, *two):
        operands = [x] * (1 + (name in two))
        drawn[name] = getattr(tr, name)(*operands, generator=resumed)
    for name in ("rand", "randn", "bits"):
        drawn[name] = getattr(tr, name)(SHAPE, generator=run["generator"])
    drawn["bernoulli"] = tr.bernoulli(p=0.3, size=SHAPE, key=keys)
    return drawn | (_go_on_training(run) if "loader" in run else {})


def main(step: str, file: str) -> None:
    if step == "store":
        run, saved = begin(), io.BytesIO()
        torch.save(run, saved)
        torch.save((tr.__version__, saved.getvalue(), go_on(run)), file)
        return
    version, pickled, expected = torch.load(file, weights_only=False)
    drawn = go_on(torch.load(io.BytesIO(pickled), weights_only=False))
    faults = [f"{name} differs" for name in expected if not drawn[name].equal(expected[name])]
    if faults:
        sys.exit("\n".join(faults))
    print(f"{tr.__version__} resumes what {version} stored, and all {len(drawn)} draws agree.")


if __name__ == "__main__":
    main(*sys.argv[1:])
