// Cauchy, as tan(pi (u - 1/2)). The cosine is a sine of the distance to the nearer end, which keeps
// the tails' precision.
#pragma once

#include "distributions/location_scale.h"

namespace torchrand::TR_TARGET {

template <class T>
struct Cauchy : LocationScale<T, Cauchy<T>> {
  static constexpr char kName[] = "cauchy";
  using LocationScale<T, Cauchy>::LocationScale;

  TR_INLINE static Lanes<T> standard(auto& column) {
    const auto u = draw_unit<T>(column);
    return sinpi(u.centre * T(0.5)) / sinpi(abs(u.edge));
  }
};

}  // namespace torchrand::TR_TARGET
