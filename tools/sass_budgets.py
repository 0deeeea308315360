"""Counts the instructions that each CUDA kernel spends on an element, and holds them to a budget.

Each pipe of a multiprocessor has its own rate, so each has its own budget: what it can do while the
memory moves the element at a given share of its speed.

A kernel's loop has branches for other dtypes, for edges and for rare values. The count is that of
the shortest way round it that calls nothing and does all that a budget names, such as two 128-bit
loads. So a kernel that no longer moves 128 bits at a time has no count, and fails.
"""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

# The instructions of each pipe. Every instruction takes an issue slot too.
PIPES = {
    "issue": r"",
    "logic": r"(IADD3|VIADD|P?LOP3|SHF|LEA|F?SEL|[IF]SETP|(V?I|F)MNMX|PRMT|MOV|I2FP|F2FP)\b",
    "multiply": r"IMAD",
    "special": r"(MUFU|POPC|FLO|(F2I|I2F|F2F|FRND)\b)",
    "float64": r"(D(ADD|MUL|FMA|SETP|MNMX)|(F2I|I2F|F2F|FRND)\S*\.[FSU]64)",
}


@dataclass(frozen=True)
class Card:
    architecture: str
    bytes_per_clock: float  # its memory's speed, over its multiprocessors and their boosted clock
    rates: tuple[int, ...]  # of each pipe, in results for each clock and multiprocessor


# An RTX 3090 has more memory speed for each multiprocessor than an RTX 4090 or an L4, whose pipes
# are the same, and so has the tightest budgets of the three.
CARDS = {
    "H100": Card("sm_90", 3350 / 132 / 1.93, (128, 64, 64, 16, 64)),
    "H200": Card("sm_90", 4800 / 132 / 1.93, (128, 64, 64, 16, 64)),
    "RTX 3090": Card("sm_86", 936 / 82 / 1.70, (128, 64, 64, 16, 2)),
}
# The pipes that are known to keep a kernel from its share of the memory's speed on a card. Each has
# the share that it does allow, and its budget holds it to that.
SHORTFALLS: dict[str, dict[str, dict[str, float]]] = {
    "H100": {"float32 uniform, transposed": {"logic": 0.8}, "a packed mask": {"logic": 0.55}},
    "H200": {
        "float32 uniform": {"logic": 0.85},
        "float32 normal": {"issue": 0.48},
        "float32 uniform, transposed": {"issue": 0.73, "logic": 0.55},
        "bfloat16 dropout, transposed or channels_last": {"logic": 0.75},
        "float32 normal, two tensor parameters": {"issue": 0.88},
        "float32 rounded to bfloat16": {"logic": 0.85},
        "float32 rounded to float8": {"issue": 0.82, "logic": 0.68},
        "a stochastic sum in bfloat16": {"logic": 0.86},
        "a packed mask": {"issue": 0.53, "logic": 0.39},
        "a class of float32 logits": {"issue": 0.79, "logic": 0.75},
        "a class of float32 weights": {"issue": 0.85, "logic": 0.75},
    },
    "RTX 3090": {"a stochastic sum in bfloat16": {"float64": 0.4}},
}
TURNS = 16  # of each thread in a large draw, as in csrc/cuda/sweep.h

LOAD, STORE, MULTIPLY = r"LDG\.E\.128", r"STG\.E\.128", r"IMAD\.WIDE\.U32"
DIVIDE, TO_BFLOAT16 = r"MUFU\.RCP ", r"F2FP?\.BF16"
PER_BLOCK = 18  # of Philox's 20 multiplies, at least so many stay in the loop


@dataclass(frozen=True)
class Budget:
    name: str
    loop: tuple[str, int]  # the kernel, and the elements of one turn
    moved: float  # the bytes that an element moves
    share: float  # of the memory's speed that it must reach
    blocks: int  # of Philox that a turn computes
    needs: dict[str, int] = field(default_factory=dict)
    period: int = 1  # the turns that those blocks serve

    def clocks(self, card: str) -> float:
        """How long the memory takes to move an element, in a multiprocessor's clocks."""
        return self.moved / CARDS[card].bytes_per_clock

    def limits(self, card: str) -> dict[str, float]:
        """The most instructions that each pipe may spend on an element."""
        shares = SHORTFALLS[card].get(self.name, {})
        most = {
            pipe: rate * self.clocks(card) / shares.get(pipe, self.share)
            for pipe, rate in zip(PIPES, CARDS[card].rates, strict=True)
        }
        return {pipe: round(x, 0 if x > 10 else 1) for pipe, x in most.items()}


def _vector(sampler: str, length: int, form: str = "along") -> tuple[str, int]:
    number = ["along", "varying", "across"].index(form)  # as in csrc/cuda/vector_kernel.h
    return f"vector_kernel<{sampler}, {length}, (Form){number}>", length


_FLOATS, _HALVES = {LOAD: 1, STORE: 1}, {LOAD: 1, STORE: 1, TO_BFLOAT16: 4}
_DROPOUT, _NORMAL, _ROUND = "Dropout<float>", "Normal<float>", "StochasticRound<float>"
# The first five also serve windows and a key for each row, which differ only before the loop.
BUDGETS = [
    Budget("float32 uniform", _vector("Uniform<float>", 4), 4, 0.9, 1, {STORE: 1}),
    Budget("float32 Bernoulli", _vector("Bernoulli", 4), 4, 0.9, 1, {STORE: 1}),
    Budget("float32 normal", _vector(_NORMAL, 4), 4, 0.7, 1, {STORE: 1, DIVIDE: 4}),
    Budget("float32 dropout", _vector(_DROPOUT, 4), 8, 0.9, 1, _FLOATS),
    Budget("bfloat16 dropout", _vector(_DROPOUT, 8), 4, 0.9, 1, _HALVES),
    Budget("int64 randint", _vector("RandInt", 4), 8, 0.9, 1, {STORE: 2}),
    Budget(
        "float32 uniform, transposed",
        _vector("Uniform<float>", 4, "across"),
        4,
        0.9,
        4,
        {STORE: 1},
        4,
    ),
    Budget(
        "float32 dropout, transposed or channels_last",
        _vector(_DROPOUT, 4, "across"),
        8,
        0.9,
        4,
        _FLOATS,
        8,
    ),
    Budget(
        "bfloat16 dropout, transposed or channels_last",
        _vector(_DROPOUT, 8, "across"),
        4,
        0.9,
        8,
        _HALVES,
        8,
    ),
    Budget(
        "float32 normal, two tensor parameters",
        _vector(_NORMAL, 4, "varying"),
        12,
        0.9,
        1,
        {STORE: 1, LOAD: 2, DIVIDE: 4},
    ),
    Budget(
        "float32 Bernoulli, tensor parameter",
        _vector("Bernoulli", 4, "varying"),
        8,
        0.9,
        1,
        {**_FLOATS, r"F2I\.": 4},
    ),
    Budget("float32 rounded to bfloat16", _vector(_ROUND, 8), 6, 0.9, 1, {**_HALVES, LOAD: 2}),
    Budget("float32 rounded to float8", _vector(_ROUND, 16), 5, 0.9, 2, {STORE: 1, LOAD: 4}),
    Budget(
        "a stochastic sum in bfloat16",
        _vector("StochasticAdd", 8),
        6,
        0.9,
        1,
        {**_HALVES, LOAD: 2, r"F2F\.F64\.F32": 16},
    ),
    Budget(
        "noise on float32 weights",
        ("list_kernel<AddNoise<float>", 8),
        8,
        0.7,
        2,
        {STORE: 2, LOAD: 2, DIVIDE: 8},
    ),
    Budget(
        "a step of AdamW in bfloat16",
        ("list_kernel<AdamW<float>", 8),
        14,
        0.9,
        3,
        {STORE: 3, LOAD: 4, TO_BFLOAT16: 12},
    ),
    Budget(
        "an average in bfloat16",
        ("list_kernel<Blend<float>", 8),
        6,
        0.9,
        1,
        {STORE: 1, LOAD: 2, TO_BFLOAT16: 4},
    ),
    # Forward and backward together may take as long as writing and reading stock's mask of bytes.
    Budget(
        "a packed mask",
        ("packed_kernel<PackedBernoulli>", 32),
        1,
        0.7,
        4,
        {r"STG\.E ": 1},
    ),
    Budget("a class of float32 logits", ("argmax_kernel<LogitArgmax>", 8), 4, 0.9, 2, {LOAD: 2}),
    Budget("a class of float32 weights", ("argmax_kernel<WeightArgmax>", 8), 4, 0.9, 2, {LOAD: 2}),
]


def _following(code: list[str], at: int) -> list[int]:
    """The instructions that may come next. Each has 16 bytes."""
    text = code[at]
    # Before sm_90, a long loop is left by a call to the instruction after its backward branch.
    jump = re.search(r"\bBRA\b.*0x(\w+)", text) or re.search(rf"CALL.*0x({16 * at + 32:x})\b", text)
    is_conditional = text.startswith("@") or re.search(r"BRA\S* !?U?[PR]", text)
    falls = is_conditional or not (jump or re.match("CALL|EXIT|RET|BRX", text))
    return [at + 1] * bool(falls) + ([int(jump[1], 16) // 16] if jump else [])


def shortest_turn(code: list[str], needs: dict[str, int]) -> list[int]:
    """The shortest cycle that has so many instructions of each pattern, or else an empty list."""
    wanted = tuple(needs.values())
    counts = [tuple(bool(re.search(pattern, text)) for pattern in needs) for text in code]
    starts = [at for at, count in enumerate(counts) if count[0]]
    queue: list[tuple[int, int, int, tuple[int, ...], tuple[int, ...]]]
    queue = [(0, start, start, wanted, (start,)) for start in starts]
    seen = set()
    while queue:
        length, start, at, missing, path = heapq.heappop(queue)
        if length and at == start:
            if not any(missing):
                return list(path[:-1])
            continue
        missing = tuple(max(a - b, 0) for a, b in zip(missing, counts[at], strict=True))
        for to in _following(code, at):
            if (start, to, missing) not in seen and (to == start or to not in path):
                seen.add((start, to, missing))
                heapq.heappush(queue, (length + 1, start, to, missing, (*path, to)))
    return []


def instructions(sass: str, budget: Budget) -> dict[str, float]:
    """By pipe, for one element, with its share of all that comes before the loop."""
    name, length = budget.loop
    (kernel,) = (each for each in sass.split("Function : ") if each.startswith(f"void {name}"))
    code = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", kernel)
    computing = shortest_turn(code, {**budget.needs, MULTIPLY: PER_BLOCK * budget.blocks})
    if not computing:
        return dict.fromkeys(PIPES, float("inf"))
    others = shortest_turn(code, budget.needs) * (budget.period - 1)

    def count(pattern: str, places: Iterable[int]) -> int:
        return sum(bool(re.match(rf"(@\S+ )?{pattern}", code[at])) for at in places)

    return {
        pipe: (
            count(x, computing + others) / budget.period + count(x, range(min(computing))) / TURNS
        )
        / length
        for pipe, x in PIPES.items()
    }
