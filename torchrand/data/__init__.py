"""A loader whose order, augmentation and collation depend on no batch size, worker or rank."""

from ._loader import DataLoader
from ._order import Order
from ._samples import Samples
from ._seeded import seeded

__all__ = ["DataLoader", "Samples", "seeded"]

# The names that pickles carry. A loader's holds its sampler too.
DataLoader.Order, Order.__qualname__ = Order, "DataLoader.Order"  # type: ignore[attr-defined]
for _each in (DataLoader, Order, Samples, seeded):
    _each.__module__ = __name__
