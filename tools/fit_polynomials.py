"""Fits the polynomials of csrc/core/maths.h and writes csrc/core/polynomials.h.

Each is the interpolant of the lowest degree that meets its tolerance, computed with mpmath.
Changing a coefficient changes the values that keys give: see docs/stream.md.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp

mp.mp.dps = 80
TOLERANCE = {"float": 2.0**-24, "double": 2.0**-53}
HALF = mp.mpf(1) / 2


Terms = list[mp.mpf]  # a polynomial's coefficients, the constant first


@dataclass(frozen=True)
class Fit:
    """`function` on [low, high], as a polynomial in x - centre."""

    name: str
    meaning: str
    function: Callable[[mp.mpf], mp.mpf]
    low: float
    high: float
    centre: float = 0.0
    types: tuple[str, ...] = ("float", "double")
    slack: float = 1.0  # above 1 where the polynomial is a small part of the result

    def nodes(self, count: int) -> list[mp.mpf]:
        """Chebyshev's."""
        low, high = mp.mpf(self.low) - self.centre, mp.mpf(self.high) - self.centre
        return [
            (low + high + (high - low) * mp.cospi((i + HALF) / count)) / 2 for i in range(count)
        ]

    def interpolate(self, count: int) -> list[Terms]:
        nodes = self.nodes(count)
        powers = mp.matrix([[x**k for k in range(count)] for x in nodes])
        return [list(mp.lu_solve(powers, [self.function(x + self.centre) for x in nodes]))]

    def value(self, found: list[Terms], x: mp.mpf) -> mp.mpf:
        return mp.polyval(found[0][::-1], x)

    def source(self, ctype: str, terms: list[str]) -> str:
        x = f"x - {self.centre}{'f' * (ctype == 'float')}" if self.centre else "x"
        return (
            f"TR_INLINE Lanes<{ctype}> {self.name}(Lanes<{ctype}> x) {{\n"
            f"  return polynomial({x}, {{\n{terms[0]}}});\n}}\n"
        )


class RationalFit(Fit):
    """A scaled quotient of two monic polynomials, for a function with a branch point at 0."""

    def nodes(self, count: int) -> list[mp.mpf]:
        """Zolotarev's, as in Beckermann, Bisch and Luce, "On the rational approximation of Markov
        functions", 2022.
        """
        m = 1 - (mp.mpf(self.low) / self.high) ** 2
        step = mp.ellipk(m) / count
        return [self.high * mp.ellipfun("dn", (i + HALF) * step, m=m) for i in range(count)]

    def interpolate(self, count: int) -> list[Terms]:
        above, below = (count + 1) // 2, count // 2
        points = [(x, self.function(x)) for x in self.nodes(count)]
        rows = [[x**k for k in range(above)] + [-y * x**k for k in range(below)] for x, y in points]
        found = list(mp.lu_solve(mp.matrix(rows), [y * x**below for x, y in points]))
        scale = found[above - 1]
        return [[c / scale for c in found[: above - 1]], found[above:], [scale]]

    def value(self, found: list[Terms], x: mp.mpf) -> mp.mpf:
        above, below = (mp.polyval([1, *terms[::-1]], x) for terms in found[:2])
        return found[2][0] * above / below

    def source(self, ctype: str, terms: list[str]) -> str:
        return (
            f"TR_INLINE Quotient<{ctype}> {self.name}(Lanes<{ctype}> x) {{\n"
            f"  return {{moderate_quotient(monic(x, {{\n{terms[0]}}}), "
            f"monic(x, {{\n{terms[1]}}})),\n"
            f"{terms[2]}}};\n}}\n"
        )


def probit_ratio(w: mp.mpf) -> mp.mpf:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.sqrt(2) * mp.erfinv(x) / x


def probit_excess(q: mp.mpf) -> mp.mpf:
    return (probit_ratio(-mp.log(4 * q)) - mp.sqrt(mp.pi / 2)) / (1 - 4 * q)


def mills(t: mp.mpf) -> mp.mpf:
    z = 4 * (1 + t) / (1 - t)
    return (z + 4) * mp.ncdf(-z) / mp.npdf(z)


def stirling(r: mp.mpf) -> mp.mpf:
    x = 1 / r
    return x * (mp.loggamma(x) - (x - HALF) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


FITS = [
    Fit("log1p_series", "(log(1 + x) - x) / x^2", lambda x: (mp.log1p(x) - x) / x**2,
        -0.2930, 0.4143, types=("float",), slack=8),
    Fit("atanh_series", "(2 atanh(s) - 2 s) / s^3 at x = s^2",
        lambda x: 2 * (mp.atanh(mp.sqrt(x)) / mp.sqrt(x) - 1) / x,
        0, 0.02944, types=("double",), slack=16),
    Fit("exp_series", "(exp(x) - 1 - x) / x^2", lambda x: (mp.expm1(x) - x) / x**2,
        -0.3466, 0.3467, slack=4),
    RationalFit("probit_centre",
        "(z / c - sqrt(pi / 2)) / c^2, with c = erf(z / sqrt 2), at 4 x = 1 - c^2",
        probit_excess, 2**-11, 0.25, slack=4),
    Fit("probit_tail", "z / c at x^2 = -log(1 - c^2)", lambda s: probit_ratio(s * s), 2.49, 4,
        centre=3.25),
    Fit("probit_far_tail", "the same", lambda s: probit_ratio(s * s), 4, 9.25, centre=6.625),
    Fit("mills_series", "(z + 4) Q(z) / phi(z) at x = (z - 4) / (z + 4)", mills, -1, 1,
        types=("double",)),
    Fit("erf_series", "erf(z / sqrt 2) / z at x = z^2",
        lambda x: mp.erf(mp.sqrt(x / 2)) / mp.sqrt(x), 0, 0.25, types=("double",)),
    Fit("stirling_series", "n (log gamma(n) - Stirling's formula) at x = 1 / n", stirling, 0, 1,
        types=("double",), slack=2.0**22),
    Fit("stirling_series", "the same, roughly", stirling, 0, 1, types=("float",), slack=2.0**9),
    Fit("sinpi_series", "sin(pi y) / y at x = y^2",
        lambda x: mp.sinpi(mp.sqrt(x)) / mp.sqrt(x), 0, 0.25),
]  # fmt: skip


def coefficients(fit: Fit, ctype: str) -> list[Terms]:
    wanted = {x: fit.function(x + fit.centre) for x in fit.nodes(200)}
    for count in range(2, 40):
        found = fit.interpolate(count)
        error = max(abs(fit.value(found, x) / y - 1) for x, y in wanted.items())
        if error < TOLERANCE[ctype] * fit.slack:
            return found
    raise ArithmeticError(f"{fit.name} does not converge")


def literal(value: mp.mpf, ctype: str) -> str:
    if ctype == "double":
        return f"{float(value):.16e}"
    return f"{struct.unpack('f', struct.pack('f', float(value)))[0]:.8e}f"


def rows_of(terms: Terms, ctype: str) -> str:
    words = [literal(c, ctype) for c in terms]
    return ",\n".join("      " + ", ".join(words[i : i + 3]) for i in range(0, len(words), 3))


def source(fit: Fit) -> str:
    print(fit.name, flush=True)
    text = f"// {fit.meaning},\n// for x in [{fit.low}, {fit.high}].\n"
    for ctype in fit.types:
        text += fit.source(ctype, [rows_of(each, ctype) for each in coefficients(fit, ctype)])
    return text


HEADER = """\
// Written by tools/fit_polynomials.py: change that, not this.
// clang-format off
#pragma once

#include "core/horner.h"

namespace torchrand::TR_TARGET {

"""

if __name__ == "__main__":
    body = "\n".join(source(fit) for fit in FITS)
    path = Path(__file__).parents[1] / "csrc/core/polynomials.h"
    path.write_text(f"{HEADER}{body}\n}}  // namespace torchrand::TR_TARGET\n")
