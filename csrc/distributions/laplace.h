// Laplace, by inverting the distribution function.
#pragma once

#include "distributions/location_scale.h"

namespace torchrand::TR_TARGET {

template <class T>
struct Laplace : LocationScale<T, Laplace<T>> {
  static constexpr char kName[] = "laplace";
  using LocationScale<T, Laplace>::LocationScale;

  TR_INLINE static Lanes<T> standard(auto& column) {
    const auto u = draw_unit<T>(column);
    auto parts = reduce<1>(abs(u.edge));  // of 1 - |centre|
    parts.fraction = select(parts.exponent == T(0), -abs(u.centre), parts.fraction);
    return with_sign_of(u.centre, -log(parts));
  }
};

}  // namespace torchrand::TR_TARGET
