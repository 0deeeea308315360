// The distributions of location + scale * X. Each derives from this, and gives X as
// standard(column).
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

template <class T, class Derived>
struct LocationScale : Sampler<T, 2> {
  static constexpr bool kRoundsParams = true;
  Lanes<T> location, scale;
  Support<T> support;

  TR_INLINE static Mask<double> valid(auto& check, auto location, auto scale) {
    return is_finite<T>(check, 0, location) && is_scale<T>(check, 1, scale);
  }

  TR_INLINE LocationScale(const Format& format, auto location, auto scale)
      : location(convert<T>(location)),
        scale(convert<T>(scale)),
        support(Support<T>::finite(format)) {}

  TR_INLINE Lanes<T> sample(auto& column) const {
    return support.keep(fma(Derived::standard(column), scale, location));
  }
};

}  // namespace torchrand::TR_TARGET
