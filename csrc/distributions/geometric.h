// Geometric, counting trials from 1: an exponential, rounded up.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

struct Geometric : Sampler<double, 1> {
  static constexpr char kName[] = "geometric";
  static constexpr bool kSpeculative = true;
  Doubles factor, largest;

  TR_INLINE static Mask<double> valid(auto& check, Doubles p) {
    return check(0, "be in [1e-300, 1]", p >= 1e-300 && p <= 1.0);
  }

  TR_INLINE Geometric(const Format& format, Doubles p)
      : factor(select(p < 1.0, 1.0 / log1p(-p), 0.0)), largest(format.largest) {}

  TR_INLINE Doubles sample(auto& column) const {
    return min(floor(log(draw_unit<double>(column)) * factor) + 1.0, largest);
  }
};

}  // namespace torchrand::TR_TARGET
