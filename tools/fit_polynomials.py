"""Fits the polynomials of csrc/core/maths.h and writes csrc/core/polynomials.h.

Each is the Chebyshev interpolant of the lowest degree that meets its tolerance, computed with
mpmath. Changing a coefficient changes the values that keys give: see docs/stream.md.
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


def probit_ratio(w: mp.mpf) -> mp.mpf:
    x = mp.sqrt(-mp.expm1(-w))
    return mp.sqrt(2) * mp.erfinv(x) / x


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
    Fit("probit_centre", "z / c, where c = erf(z / sqrt 2) and x = -log(1 - c^2)", probit_ratio,
        0, 6.25, centre=3.125, slack=2),
    Fit("probit_tail", "probit_centre(x^2)", lambda s: probit_ratio(s * s), 2.5, 4, centre=3.25),
    Fit("probit_far_tail", "probit_centre(x^2)", lambda s: probit_ratio(s * s), 4, 9.25,
        centre=6.625),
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


def coefficients(fit: Fit, ctype: str) -> list[mp.mpf]:
    """The fit's coefficients, the constant first."""
    low, high = mp.mpf(fit.low) - fit.centre, mp.mpf(fit.high) - fit.centre
    points = [low + (high - low) * (i + HALF) / 200 for i in range(200)]
    wanted = [fit.function(x + fit.centre) for x in points]
    for terms in range(2, 40):
        nodes = [
            (low + high + (high - low) * mp.cospi((i + HALF) / terms)) / 2 for i in range(terms)
        ]
        powers = mp.matrix([[x**k for k in range(terms)] for x in nodes])
        found = list(mp.lu_solve(powers, [fit.function(x + fit.centre) for x in nodes]))
        errors = (mp.polyval(found[::-1], x) / y - 1 for x, y in zip(points, wanted, strict=True))
        if max(map(abs, errors)) < TOLERANCE[ctype] * fit.slack:
            return found
    raise ArithmeticError(f"{fit.name} does not converge")


def literal(value: mp.mpf, ctype: str) -> str:
    if ctype == "double":
        return f"{float(value):.16e}"
    return f"{struct.unpack('f', struct.pack('f', float(value)))[0]:.8e}f"


def source(fit: Fit) -> str:
    print(fit.name, flush=True)
    text = f"// {fit.meaning}, for x in [{fit.low}, {fit.high}].\n"
    for ctype in fit.types:
        terms = [literal(c, ctype) for c in coefficients(fit, ctype)]
        x = f"x - {fit.centre}{'f' * (ctype == 'float')}" if fit.centre else "x"
        rows = ",\n".join("      " + ", ".join(terms[i : i + 3]) for i in range(0, len(terms), 3))
        text += f"TR_INLINE Lanes<{ctype}> {fit.name}(Lanes<{ctype}> x) {{\n"
        text += f"  return polynomial({x},\n{rows});\n}}\n"
    return text


HEADER = """\
// Written by tools/fit_polynomials.py: change that, not this.
// clang-format off
#pragma once

namespace torchrand::TR_TARGET {

// c0 + c2 y + c4 y^2 + ..., of the coefficients c0, c1, c2, ...
template <class T>
TR_INLINE Lanes<T> even_terms(Lanes<T>, T c0, T = 0) { return c0; }
template <class T, class... Rest>
TR_INLINE Lanes<T> even_terms(Lanes<T> y, T c0, T, T c2, Rest... rest) {
  return fma(even_terms<T>(y, c2, rest...), y, c0);
}

// Horner's rule in x^2, twice: two short chains overlap where one long one would wait.
template <class T, class... Rest>
TR_INLINE Lanes<T> polynomial(Lanes<T> x, T c0, Rest... rest) {
  const auto square = x * x;
  return fma(even_terms<T>(square, rest...), x, even_terms<T>(square, c0, rest...));
}

"""

if __name__ == "__main__":
    body = "\n".join(source(fit) for fit in FITS)
    path = Path(__file__).parents[1] / "csrc/core/polynomials.h"
    path.write_text(f"{HEADER}{body}\n}}  // namespace torchrand::TR_TARGET\n")
