"""Every target for speed, by the title of a benchmark's table and the name of its row.

A target is a goal, and is never lowered to be met. One that is missed stays, with its reason. A
regression is found apart from these, by comparing a run with the stored results.

Titles and names are patterns for fnmatch, and the first that fits counts. Unless it is a limit, a
target is the least ratio of the peer's time to ours. The CPU's are for a Zen 5 with AVX-512.
"""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple


class Target(NamedTuple):
    value: float
    missed: str = ""  # why it is not met, if it is not
    column: str | None = None  # the one that is judged, if not those that the table names
    is_limit: bool = False  # whether the result must stay below it
    is_halved: bool = False  # whether it is half as high on AVX2, and absent on other paths

    def is_met(self, result: float) -> bool:
        return result < self.value if self.is_limit else result >= self.value

    def on(self, path: str) -> Target | None:
        """The target for this CPU path. Halving never takes a target of 0.95 or more below that."""
        if not self.is_halved or path == "avx512":
            return self
        value = max(self.value / 2, 0.95 * (self.value >= 0.95))
        return self._replace(value=value) if path == "avx2" else None


def wide(value: float, missed: str = "") -> Target:
    """For work whose time is in the vector kernels."""
    return Target(value, missed, is_halved=True)


def below(value: float, column: str | None = None) -> Target:
    return Target(value, column=column, is_limit=True)


_BYTE_AN_ITEM = 10**7 / 2**20  # in MB
_BARE = (
    "Philox takes three quarters of a uniform's time. The rest is the parameters, the clamps and "
    "the tails, which the bare loop lacks, and 8% for starting each tile."
)
_AT_MEMORYS_SPEED = (
    "Both sides move the data at the memory's speed. Ours also runs Python both ways, which takes "
    "0.1 ms once the data has emptied the caches."
)
_WITHIN_THE_SPREAD = "It is on the line: the ratio moves by a tenth between runs, to either side."
_ONLY_ON_AVX2 = "It is met on AVX-512, and has not been profiled on AVX2."

Tables = Mapping[str, Mapping[str, Target | tuple[Target, ...]]]

CPU: Tables = {
    "Draws": {
        "uniform": wide(7),
        "normal": wide(5.2),
        "log-normal": wide(40),
        "truncated normal": wide(30),
        "exponential": wide(32),
        "Bernoulli": wide(40),
        "binomial(100, 0.3)": wide(11),
        "gamma(2.5)": wide(17),
        "poisson(30)": wide(9.5),
        "randint": wide(5),
        "float64 uniform": wide(5),
        "float64 normal": wide(9.5),
        "bfloat16 normal": wide(7),
        "binomial, tensor parameters": wide(5),
        "gamma, tensor parameter": wide(9.5),
        "poisson, tensor parameter": wide(6),
        "normal, tensor parameters": wide(4),
        "dropout, forward and backward": wide(9),
        "randperm": wide(3.8),
        "multinomial": wide(29, _WITHIN_THE_SPREAD),
    },
    "Attention": {
        "*2048, 64) bfloat16 *": Target(
            0.95,
            "Four of its seven matrix products take float32 weights, and run at the CPU's peak. "
            "Stock rounds the weights to bfloat16, which is less exact and halves those four.",
        ),
        "* / no dropout": Target(0.95),
    },
    "Layouts": {"dropout *": wide(5), "*": wide(0.95, _AT_MEMORYS_SPEED)},
    "Whole models": {
        "noise on * float32 weights": wide(5),
        "noise on *, the sum for 32 keys": wide(6.5),
        "noise on 500 tensors*": wide(3),
        "AdamW on 500 tensors*": wide(0.8),
        "AdamW on *, against fused": wide(0.85),
        "stochastic *": wide(1),
        "EMA *": wide(0.75),
    },
    "Samples and tokens": {
        "per_sample *": Target(0.7),
        "categorical *top-*": wide(30, _WITHIN_THE_SPREAD),
    },
    "Bare loops": {"*": Target(0.85, _BARE)},
    "Small calls": {
        "16: randn": Target(0.3, "Stock's whole call takes less than our key and our allocation."),
        "16: dropout, both ways": Target(0.75),
        "16: the same through torch.ops": Target(0.6),
        "1024: normal_": Target(0.9, _ONLY_ON_AVX2),
        "1024: *": Target(0.9),
        "4096: randperm": Target(
            0.95, "Its 24 rounds of hashing are half of the call, and its values are stable."
        ),
        "4096: gumbel_softmax": Target(0.95, _ONLY_ON_AVX2),
        "4096: *": Target(0.95),
        "(4, 1024): categorical": Target(10),
    },
    "The host's time": {
        "dropouts *, under enable": Target(0.85),
        "dropouts *, in per_sample": Target(0.5),
        "attention *, under enable": Target(1.4),
        "attention *, in per_sample": Target(1),
        "a BERT *, under enable": Target(
            1,
            "Each of its seven draws runs Python both ways, with cold caches, which takes as long "
            "as the kernels save.",
        ),
        "a BERT *, in per_sample": Target(0.75),
        "a batch of 8 integers*": Target(
            0.33,
            "Code that may draw needs three generators saved, seeded, compared and put back for "
            "each batch. For Python's random alone that takes nearly all of the target's time.",
        ),
    },
    "Programs": {
        "Llama *": Target(0.95),
        "its generate*": Target(
            0.98,
            "Each of its 64 calls of attention crosses into a Python kernel, which sees that there "
            "is no dropout and calls stock's. A kernel with no Python code in it is no faster.",
        ),
        "crops, flips *": Target(0.98),
        "1,000 dropouts *": Target(0.65),
        "GPT-2 *": Target(1.1),
        "a vision model *": Target(1.1),
        "making a GPT-2 *": Target(3, column="drop_in=False"),
    },
    "distilgpt2": {"enable": Target(1.4)},
    "Compiled": {"GPT-2 *": Target(1.5)},
    "Against no dropout": {"GPT-2 *": Target(0.95), "a vision model *": Target(0.8)},
    "Starting a loader": {
        "the first batch of 10^7 *": (below(2000, "ms"), below(16 * _BYTE_AN_ITEM, "MB")),
        "*": (below(50, "ms"), below(20, "MB")),
    },
    "Padding": {"with lengths": below(5)},
    "Runs": {
        "augmenting *": Target(0.85),
        "dropout both ways on a flattened *": Target(0.77),
        "a Brownian increment *": wide(8),
        "a step of the GPT-2 *": Target(0.95),
    },
    "Replay": {"*": below(40)},
}

# Rows that are timed only where another library is installed.
OPTIONAL: Tables = {
    "Whole models": {"AdamW on *, against torchao": wide(6)},
    "Programs": {"the images, through torchvision*": Target(0.98)},
}

# For an H100 or H200. None of these has been run on one.
GPU: Tables = {
    "2^*, bandwidth": {"normal / fill_": Target(0.7), "*": Target(0.9)},
    "2^*, cuRAND": {},
    "2^*": {"*": Target(1)},
    "*, tokens": {"* / a sort": Target(5), "*": Target(1)},
    "small, *": {"*": Target(1 / 1.5)},
    "bfloat16 attention *": {"attention (8, 16, *, 64)": Target(0.8)},
    "BERT, *": {"*, ms": Target(1), "*, peak MiB": Target(1.001)},
    "The host's time for a GPU's attention, in ms": {"both ways": below(0.3)},
}


def targets_of(title: str, row: str) -> tuple[Target, ...]:
    for tables in CPU, OPTIONAL, GPU:
        rows = next((rows for pattern, rows in tables.items() if fnmatchcase(title, pattern)), {})
        for pattern, found in rows.items():
            if fnmatchcase(row, pattern):
                return (found,) if isinstance(found, Target) else found
    return ()
