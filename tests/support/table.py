"""The elementwise draws. The tests of every promise run over these tables."""

from dataclasses import dataclass

import pytest
import torch
from distribution_table import FILLS, FLOATING

import torchrand as tr


@dataclass(frozen=True)
class Perturbation:
    """A function of `inputs` tensors and then `numbers`."""

    name: str
    numbers: tuple
    inputs: int = 1
    options: tuple = ()
    writes: bool = True  # takes inplace= and out=
    dtypes: tuple = tuple(FLOATING)

    def on(self, x, **keywords):
        tensors = [x] if self.inputs == 1 else [x, (x * x).detach()]
        return getattr(tr, self.name)(*tensors, *self.numbers, **dict(self.options), **keywords)

    def __call__(self, shape, dtype=None, device="cpu", **source):
        return self.on(torch.full(shape, 1.5, dtype=dtype, device=device), **source)

    def over(self, tensor, **source):
        tensor.fill_(1.5)
        if self.writes:
            return self.on(tensor, inplace=True, **source)
        return tensor.copy_(self.on(tensor, **source))


PERTURBATIONS = [
    Perturbation("dropout", (0.3,)),
    Perturbation("alpha_dropout", (0.3,), options=(("training", True),)),
    Perturbation(
        "affine_dropout", (0.3,), options=(("scale", 2.0), ("shift", 0.5), ("fill", -1.0))
    ),
    Perturbation("dropout_add", (0.3,), inputs=2, writes=False),
    Perturbation("merge", (0.3,), inputs=2, writes=False),
    Perturbation("gaussian_dropout", (0.3,), writes=False),
    Perturbation("gaussian_noise", (0.3,), writes=False),
]


class Rounding(Perturbation):
    """Rounds to float8, whose values every wider dtype holds, and then converts back."""

    def on(self, x, **keywords):
        return super().on(x + 0.125, **keywords).to(x.dtype)


class Adding(Perturbation):
    def on(self, x, **keywords):
        small = torch.finfo(x.dtype).eps / 3
        return tr.stochastic_add_(x.clone(), 1.0, alpha=small, **keywords)


ROUNDINGS = [
    Rounding("stochastic_round", (torch.float8_e5m2,), writes=False),
    Adding("stochastic_add_", (), writes=False, dtypes=(torch.float32, *FLOATING[2:])),
]

DRAWS = [*FILLS, *PERTURBATIONS, *ROUNDINGS]


def each(rows):
    return pytest.mark.parametrize("draw", rows, ids=lambda row: row.name)


def each_dtype(rows):
    cases = [pytest.param(r, d, id=f"{r.name}-{str(d)[6:]}") for r in rows for d in r.dtypes]
    return pytest.mark.parametrize(("draw", "dtype"), cases)


def each_params(rows, field="params"):
    cases = [pytest.param(r, p, id=f"{r.name}{p}") for r in rows for p in getattr(r, field)]
    return pytest.mark.parametrize(("draw", "params"), cases)


def attend(x, **source):
    """Attention's weights after their dropout, which have the shape of `x`."""
    values = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    return tr.scaled_dot_product_attention(x, values, values, None, 0.3, **source)


# Every function that draws, as f(x, **source) of a positive (4, 6) float tensor. A fill gets x as
# a parameter where its first can be any positive number.
EVERYTHING = {
    **{f.name: lambda x, f=f, **s: x * f(x.shape, device=x.device, **s) for f in FILLS},
    **{
        f.name + "_": lambda x, f=f, **s: x * f.over((x * 0).to(f.dtypes[0]), **s)
        for f in FILLS[::3]
    },
    **{
        f"{f.name}-tensor": lambda x, f=f, **s: f.function(x, *f.params[0][1:], **s)
        for f in FILLS
        if f.name in ("normal", "trunc_normal", "exponential", "gamma", "beta")
    },
    **{e.name: e.on for e in [*PERTURBATIONS, *ROUNDINGS]},
    "dropout-inplace": lambda x, **s: tr.dropout(x * x, inplace=True, **s),
    "dropout-out": lambda x, **s: tr.dropout(x, out=x * 0, mask_shape=(x.shape[1],), **s),
    "dropout1d": tr.dropout1d,
    "drop_path": tr.drop_path,
    "rand": lambda x, **s: x * tr.rand(*x.shape, **s),
    "randn_like": lambda x, **s: x * tr.randn_like(x, **s),
    "bits": lambda x, **s: x * tr.bits(x.shape, **s),
    "init": lambda x, **s: x * tr.init.kaiming_uniform_(x.detach() * 0, **s),
    "dirichlet": tr.dirichlet,
    "gumbel_softmax": lambda x, **s: tr.gumbel_softmax(x, hard=True, **s),
    "categorical": lambda x, **s: x.gather(1, tr.categorical(x, 3, temperature=x[:, 0], **s)),
    "categorical-filtered": lambda x, **s: x.gather(1, tr.categorical(x, 1, top_p=0.7, **s)),
    "multinomial": lambda x, **s: x.gather(1, tr.multinomial(x, 1, **s)),
    "randperm": lambda x, **s: x * tr.randperm(x.shape[1], **s),
    "shuffle": lambda x, **s: tr.shuffle(x, 1, **s),
    "choice": lambda x, **s: tr.choice(x, 9, **s),
    "scaled_dot_product_attention": lambda x, **s: x * (attend(x, **s) != 0),
    "random_crop": lambda x, **s: tr.random_crop(x, (2, 2), **s),
}  # fmt: skip
each_function = pytest.mark.parametrize("function", EVERYTHING.values(), ids=EVERYTHING)
each_source = pytest.mark.parametrize("kind", ["default", "generator", "key"])


def source(kind):
    """Keywords for a source of this kind, which starts from the same point each time."""
    torch.manual_seed(3)
    return {"default": {}, "generator": {"generator": tr.Generator(3)}, "key": {"key": tr.key(3)}}[
        kind
    ]


def positive(*shape):
    return tr.uniform(0.5, 2, shape or (4, 6), key=tr.key(0)).requires_grad_()
