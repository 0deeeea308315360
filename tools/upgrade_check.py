"""A program for earlier releases. `make package-check` runs it on each, and then on this version.

With `store FILE` it saves a run that is under way, and what that run draws next. With
`resume FILE` it opens those objects and must draw the same.
"""

from __future__ import annotations

import io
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
    return drawn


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
