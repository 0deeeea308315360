"""A loader whose order, augmentation and collation depend on no batch size, worker or rank."""

from ._loader import DataLoader
from ._samples import Samples
from ._seeded import seeded

__all__ = ["DataLoader", "Samples", "seeded"]

for _each in (DataLoader, Samples, seeded):
    _each.__module__ = __name__  # the name that pickles carry
