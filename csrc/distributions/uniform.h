// Uniform on [low, high), from the first 24 or 53 digits of the column.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

template <class T>
struct Uniform : Sampler<T, 2> {
  static constexpr char kName[] = "uniform";
  Lanes<T> middle, radius;  // unlike high - low, these cannot overflow
  Support<T> support;

  TR_INLINE static Mask<double> valid(const Format& format, Doubles low, Doubles high) {
    return format.holds(low) && format.holds(high) && (low == high || format.at_least(low) < high);
  }

  TR_INLINE Uniform(const Format& format, Doubles low, Doubles high)
      : middle(convert<T>(fma(high, 0.5, low * 0.5))),
        radius(convert<T>(fma(high, 0.5, low * -0.5))),
        support(Support<T>::between(low, high, format.at_least(low), format.below(high))) {}

  TR_INLINE Lanes<T> sample(auto& column) const {
    Lanes<T> centre;  // 2 u - 1, exactly
    if constexpr (kIsFloat<T>) {
      centre = fma(convert<T>(reinterpret<int32_t>(column.word(0) >> 8)), 0x1p-23f, -1.0f);
    } else {
      const auto low = convert<T>(reinterpret<int32_t>(column.word(1) >> 11));
      centre = fma(low, 0x1p-52, fma(to_double(column.word(0)), 0x1p-31, -1.0));
    }
    return support.keep(fma(centre, radius, middle));
  }
};

}  // namespace torchrand::TR_TARGET
