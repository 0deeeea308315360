"""The table that a record prints."""

import os
import sys
from collections import Counter
from collections.abc import Sequence

from .draw import Draw

_HEADINGS = "place", "function", "calls", "elements", "drawn by"
_LACKS_STOCK = "torchrand 0.3.0 made this record without enable, so it may lack stock's draws."


def _short_place(place: str) -> str:
    """The place, without the folder from which its file is imported."""
    folders = [os.path.join(os.path.abspath(folder), "") for folder in sys.path]
    return min((place.removeprefix(folder) for folder in folders), key=len, default=place)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def _totals_line(draws: Sequence[Draw]) -> str:
    own = [draw for draw in draws if draw.served]
    served, total = (sum(draw.shape.numel() for draw in each) for each in (own, draws))
    if len(own) == len(draws):
        return f"torchrand made {_count(len(own), 'draw')}, and left none to stock."
    share = served * 1000 // max(total, 1) / 10  # rounded down, so that 100% means all
    return (
        f"torchrand made {len(own):,} of {_count(len(draws), 'draw')}, "
        f"with {share:g}% of the elements. Stock made the rest."
    )


def summary(draws: Sequence[Draw], lacks_stock: bool) -> str:
    """A row for each place, function and reason, in the order of their first draws."""
    calls: Counter[tuple[str, str, str | None]] = Counter()
    elements = calls.copy()
    for draw in draws:
        calls[draw.place, draw.function, draw.reason] += 1
        elements[draw.place, draw.function, draw.reason] += draw.shape.numel()
    rows = [_HEADINGS]
    for (place, function, reason), count in calls.items():
        maker = "torchrand" if reason is None else f"stock: {reason}"
        total = elements[place, function, reason]
        rows.append((_short_place(place), function, f"{count:,}", f"{total:,}", maker))
    widths = [max(len(row[i]) for row in rows) for i in range(4)]
    layout = "{{:{}}}  {{:{}}}  {{:>{}}}  {{:>{}}}  {{}}".format(*widths)
    lines = (
        [*(layout.format(*row) for row in rows), _totals_line(draws)] if draws else ["No draws."]
    )
    return "\n".join([*lines, _LACKS_STOCK] if lacks_stock else lines)
