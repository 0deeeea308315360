// What the binomial and Poisson samplers share: a search for small means, and for the others
// Hoermann's transformed rejection. The latter's squeeze is left out: lanes that run together
// would all wait for the full test anyway.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

// The mean from which rejection is used.
constexpr double kRejectionMean = 10;

// The count at which the distribution function passes a unit, given P(0) and with
// P(k) / P(k - 1) = slope / k - drop. What rounding leaves over past `last` is rejected.
TR_INLINE Attempt<double> search_count(auto& column, Mask<double> wanted, Doubles mass,
                                       Doubles slope, Doubles drop, Doubles last) {
  auto rest = draw_unit<double>(column, 1).value();
  Doubles count = 0.0;
  auto open = wanted && rest > mass;
  for (int k = 1; k <= 64 && any(open); ++k) {  // P(64) < 2^-96 for a mean below 10
    count = select(open, Doubles(k), count);
    rest = rest - mass;
    mass = mass * fma(slope, 1.0 / k, -drop);
    open = open && rest > mass;
  }
  return {min(count, last), !open && count <= last};
}

TR_INLINE Attempt<double> either(Mask<double> first, Attempt<double> a, Attempt<double> b) {
  return {select(first, a.value, b.value), (first && a.accepted) || (!first && b.accepted)};
}

// A proposal, as its distance from the floor of the mean, and a height under the hat there.
struct Proposal {
  Doubles offset, height;
};

struct Hat {
  Doubles a, b, shift, area;

  TR_INLINE Proposal propose(auto& column) const {
    // 32 digits give each count its share to 2^-22 while b, about 2.5 sd, is small.
    Doubles rest = 0.5;
    if (any(b > 1024.0))
      rest = select(b > 1024.0, (to_double(column.word(2)) + 0.5) * 0x1p-32, rest);
    const auto u = fma(to_double(column.word(1)) - 0x1p31, 0x1p-32, rest * 0x1p-32);
    const auto reciprocal = 1.0 / max(0.5 - abs(u), 0x1p-54), bend = a * reciprocal;
    const auto v = convert<double>(draw_unit<float>(column, 0).value());
    return {floor(fma(fma(bend, 2.0, b), u, shift)), v * area / fma(bend, reciprocal, b)};
  }
};

}  // namespace torchrand::TR_TARGET
