"""Checks that the entry neither loses nor keeps references to None, True and False."""

import sys

import torch

import torchrand as tr

CALLS = 5000


def calls() -> None:
    x, key = torch.zeros(4, 4), tr.key(0)
    tr.add_noise_(x, 1.0, key=key)  # for which the entry gives True
    tr.add_noise_(x.unbind(1), 1.0, key=key)  # False, since the columns may overlap
    tr.rand(1, 4, generator=[tr.Generator(0)])  # None, since it declines a list


calls()
before = [sys.getrefcount(each) for each in (None, True, False)]
for _ in range(CALLS):
    calls()
changes = [sys.getrefcount(x) - n for x, n in zip((None, True, False), before, strict=True)]
if max(map(abs, changes)) > CALLS / 2:
    sys.exit(f"The references to None, True and False changed by {changes}.")
print("The entry keeps count of its references.")
