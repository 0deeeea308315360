"""The one table of stock's random calls, behind `enable`, `override` and `patch`."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import init
from .._functions import continuous, discrete, structured_dropout
from .._functions.dropout import ALPHA_DROPOUT, DROPOUT, alpha_dropout, dropout
from .._functions.factories import rand, rand_like, randn, randn_like
from .._functions.gamma import dirichlet, gamma
from .._functions.integers import randint, randint_like
from .._record.listening import listed_as
from .._sources.named_generators import as_in_forward
from .._sources.overrides import in_stock_block
from .._sources.sample_keys import SampleKeys, named_generator_error, refuse_samples
from .._sources.source import AnyGenerator
from .._torch import dispatcher
from .._types import Args, Function, Kwargs
from . import adapters, offers
from .adapters import factory, filling, of_floats
from .attention import attention
from .fallback import IN_STOCK, NO_VALUES, REFUSALS, call_stock, fall_back, reason_for


class Call(NamedTuple):
    """An adapter, and the names under which stock offers the same call.

    `functions` are what a function mode sees. The rest are aten's operators, separated by spaces:
    the `kernels` draw, the `wrappers` allocate and then call a kernel, and the `differentiable`
    ones are served above autograd, so that their backward is torchrand's.
    """

    adapter: Function
    functions: tuple[Function, ...] = ()
    kernels: str = ""
    wrappers: str = ""
    differentiable: str = ""
    generator_at: int | None = None  # where it takes a torch.Generator by position
    is_dropout: bool = False  # whether `enable` converts its operators by default
    offer: Function | None = None  # what may make a usual call sooner than the adapter

    def operators(self) -> list[str]:
        return f"{self.kernels} {self.wrappers} {self.differentiable}".split()


def _overloads(name: str, overloads: str) -> str:
    return " ".join(f"{name}.{each}".removesuffix(".default") for each in overloads.split())


_FACTORY = "default generator out generator_out"
_NORMALS = "Tensor_float float_Tensor Tensor_Tensor"
ATTENTION = Call(
    attention,
    (F.scaled_dot_product_attention,),
    differentiable="scaled_dot_product_attention",
    is_dropout=True,
    offer=offers.attention,
)
RANDPERM = Call(
    adapters.randperm,
    (torch.randperm,),
    "randperm.generator_out",
    "randperm randperm.generator randperm.out",
)
DIRICHLET = Call(
    of_floats(dirichlet), (dispatcher.sample_dirichlet,), "_sample_dirichlet", generator_at=1
)

TABLE = [
    Call(filling(continuous.uniform_), (Tensor.uniform_,), "uniform_"),
    Call(filling(continuous.normal_), (Tensor.normal_,), "normal_"),
    Call(filling(continuous.log_normal_, (1, "std", 0)), (Tensor.log_normal_,), "log_normal_"),
    Call(filling(continuous.cauchy_, (1, "sigma", 0)), (Tensor.cauchy_,), "cauchy_"),
    Call(filling(continuous.exponential_), (Tensor.exponential_,), "exponential_"),
    Call(filling(discrete.geometric_, (0, "p", 1)), (Tensor.geometric_,), "geometric_"),
    Call(adapters.bernoulli_, (Tensor.bernoulli_,), "bernoulli_.float bernoulli_.Tensor"),
    Call(adapters.random_, (Tensor.random_,), "random_ random_.to random_.from"),
    Call(factory(rand), (torch.rand,), wrappers=_overloads("rand", _FACTORY)),
    Call(factory(randn), (torch.randn,), wrappers=_overloads("randn", _FACTORY)),
    Call(rand_like, (torch.rand_like,), wrappers="rand_like rand_like.generator"),
    Call(randn_like, (torch.randn_like,), wrappers="randn_like randn_like.generator"),
    Call(
        factory(randint),
        (torch.randint,),
        wrappers=_overloads("randint", f"{_FACTORY} low low_generator low_out low_generator_out"),
    ),
    Call(
        randint_like,
        (torch.randint_like,),
        wrappers=_overloads(
            "randint_like",
            "default generator Tensor Tensor_generator low_dtype low_generator_dtype",
        ),
    ),
    RANDPERM,
    Call(
        adapters.normal,
        (torch.normal,),
        _overloads("normal", f"{_NORMALS} Tensor_float_out float_Tensor_out Tensor_Tensor_out"),
        "normal.float_float normal.float_float_out",
    ),
    Call(
        adapters.bernoulli,
        (torch.bernoulli, Tensor.bernoulli),
        "bernoulli.out",
        "bernoulli bernoulli.p bernoulli.Tensor",
    ),
    Call(of_floats(discrete.poisson), (torch.poisson,), "poisson", generator_at=1),
    Call(adapters.binomial, (torch.binomial,), "binomial", generator_at=2),
    Call(
        adapters.multinomial, (torch.multinomial, Tensor.multinomial), "multinomial multinomial.out"
    ),
    Call(
        of_floats(gamma),
        (dispatcher.standard_gamma,),
        differentiable="_standard_gamma",
        generator_at=1,
    ),
    DIRICHLET,
    ATTENTION,
    Call(adapters.relaxed_choice, (F.gumbel_softmax,)),
    Call(adapters.native_dropout, kernels="native_dropout", is_dropout=True),
    Call(adapters.rrelu, (F.rrelu,)),
]
for _name in ("rrelu_with_noise rrelu_with_noise.out", "rrelu_with_noise_"):
    _adapter = adapters.rrelu_with_noise(inplace=_name.endswith("_"))
    TABLE.append(Call(_adapter, (), _name, generator_at=5))
_ours: Function
_PERTURBATIONS = {dropout: DROPOUT, alpha_dropout: ALPHA_DROPOUT}
for _ours in _PERTURBATIONS:
    for _prefix in ("", "feature_"):
        for _suffix in ("", "_"):
            _name = _prefix + _ours.__name__ + _suffix
            _adapter = adapters.dropping(_ours, bool(_suffix), bool(_prefix))
            _stock = getattr(torch, _name)
            _call = Call(_adapter, (_stock,), differentiable=_name, is_dropout=True)
            _offer = offers.of_dropout(_PERTURBATIONS[_ours], is_in_place=bool(_suffix))
            TABLE.append(_call if _prefix else _call._replace(offer=_offer))

# The rest are Python functions around those operators. A mode is off inside the call that it
# handles, so it must know them too.
for _ours in (
    *(dropout, structured_dropout.dropout1d, structured_dropout.dropout2d),
    *(structured_dropout.dropout3d, alpha_dropout, structured_dropout.feature_alpha_dropout),
):
    _stock = getattr(F, _ours.__name__)
    _trains = "alpha" not in _ours.__name__
    _call = Call(adapters.functional_dropout(_ours, _stock, _trains), (_stock,))
    if _ours in _PERTURBATIONS:
        _call = _call._replace(offer=offers.of_dropout(_PERTURBATIONS[_ours], _trains))
    TABLE.append(_call)
for _dims in (2, 3):
    for _suffix in ("", "_with_indices"):
        _stock = getattr(F, f"fractional_max_pool{_dims}d{_suffix}")
        TABLE.append(Call(adapters.pooling(_stock, _dims), (_stock,)))
for _name in init.__all__:  # most never reach a mode, which sees the calls inside them instead
    _adapter = adapters.kaiming_uniform_ if _name == "kaiming_uniform_" else getattr(init, _name)
    TABLE.append(Call(_adapter, (getattr(torch.nn.init, _name),)))

SERVED = {function: call for call in TABLE for function in call.functions}


def named_generator(call: Call, args: Args, kwargs: Kwargs) -> torch.Generator | None:
    """The torch.Generator that a stock call names, or None."""
    at = call.generator_at
    return args[at] if at is not None and at < len(args) else kwargs.get("generator")


def serve(
    call: Call, name: str, stock: Function, args: Args, kwargs: Kwargs, generator: AnyGenerator
) -> Any:
    """Makes a stock call for a mode with this generator, unless it names a torch.Generator."""
    named, in_samples = named_generator(call, args, kwargs), isinstance(generator, SampleKeys)
    if named is torch.default_generator and in_samples:
        named = None
    if named is not None and in_samples:
        raise named_generator_error(name)
    is_stocks = not in_samples and in_stock_block()
    if is_stocks or isinstance(named, torch.Generator):
        draw = partial(call_stock, IN_STOCK, stock) if is_stocks else stock
        if not isinstance(named, torch.Generator) or torch.compiler.is_dynamo_compiling():
            return draw(*args, **kwargs)
        return as_in_forward(named, partial(draw, *args, **kwargs))
    return adapt(call, name, stock, args, kwargs, generator if named is None else named, True)


def adapt(
    call: Call,
    name: str,
    stock: Function,
    args: Args,
    kwargs: Kwargs,
    generator: AnyGenerator,
    warns: bool,
) -> object:
    """Makes a stock call with its adapter, or with the function `stock` if that refuses."""
    try:
        with listed_as(function=name):
            result = call.adapter(*args[: call.generator_at], **{**kwargs, "generator": generator})
    except REFUSALS as refusal:
        reason = reason_for(refusal)
    else:
        return call_stock(NO_VALUES, stock, *args, **kwargs) if result is None else result
    refuse_samples(name, generator, reason)
    return fall_back(name, reason, stock, args, kwargs, warns)
