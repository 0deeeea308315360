// Gumbel, as -log(-log u).
#pragma once

#include "distributions/location_scale.h"

namespace torchrand::TR_TARGET {

template <class T>
struct Gumbel : LocationScale<T, Gumbel<T>> {
  static constexpr char kName[] = "gumbel";
  using LocationScale<T, Gumbel>::LocationScale;

  TR_INLINE static Lanes<T> standard(auto& column) { return -log(-log(draw_unit<T>(column))); }
};

}  // namespace torchrand::TR_TARGET
