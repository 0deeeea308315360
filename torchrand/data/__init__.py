"""Loaders whose order, augmentation and collation depend on no batch size, worker or rank."""

from ._eval_loader import EvalLoader, EvalOrder
from ._loader import DataLoader
from ._mixture import Mixture
from ._order import Order
from ._samples import Samples
from ._seeded import seeded

__all__ = ["DataLoader", "EvalLoader", "Mixture", "Samples", "seeded"]

# The names that pickles carry. A loader's holds its sampler too.
for _loader, _sampler in (DataLoader, Order), (EvalLoader, EvalOrder):
    _loader.Order, _sampler.__qualname__ = _sampler, f"{_loader.__name__}.Order"  # type: ignore[union-attr]
for _each in (DataLoader, Order, EvalLoader, EvalOrder, Mixture, Samples, seeded):
    _each.__module__ = __name__
