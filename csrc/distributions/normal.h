// Normal, by inverting the distribution function.
#pragma once

#include "distributions/location_scale.h"

namespace torchrand::TR_TARGET {

template <class T>
struct Normal : LocationScale<T, Normal<T>> {
  static constexpr char kName[] = "normal";
  using LocationScale<T, Normal>::LocationScale;

  TR_INLINE static Lanes<T> standard(auto& column) { return draw_normal<T>(column); }
};

}  // namespace torchrand::TR_TARGET
