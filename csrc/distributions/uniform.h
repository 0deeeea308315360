// Uniform on [low, high), from the first 24 or 53 digits of the column.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

template <class T>
struct Uniform : Sampler<T, 2> {
  static constexpr char kName[] = "uniform";
  static constexpr bool kSpeculative = true;
  Lanes<T> start, radius;  // unlike high - low, the radius cannot overflow
  Bounds<T> support;

  TR_INLINE static Mask<double> valid(auto& check, Doubles low, Doubles high) {
    const Format& format = check.format;
    return check(0, "be finite, and in the range of {dtype}", format.holds(low)) &&
           check(1, "be finite, and in the range of {dtype}", format.holds(high)) &&
           check(0, "not exceed {1}", low <= high) &&
           check(0, "leave a {dtype} value between it and {1}",
                 low == high || format.at_least(low) < high);
  }

  TR_INLINE Uniform(const Format& format, Doubles low, Doubles high)
      : start(convert<T>(low)),
        radius(convert<T>(fma(high, 0.5, low * -0.5))),
        support(low, high, format.at_least(low), format.below(high)) {}

  TR_INLINE Lanes<T> sample(auto& column) const {
    Lanes<T> twice;  // 2 u, exactly
    if constexpr (kIsFloat<T>) {
      twice = convert<T>(reinterpret<int32_t>(column.word(0) >> 8)) * 0x1p-23f;
    } else {
      const auto low = convert<T>(reinterpret<int32_t>(column.word(1) >> 11));
      twice = fma(low, 0x1p-52, to_double(column.word(0)) * 0x1p-31);
    }
    return support.keep(fma(twice, radius, start));
  }
};

}  // namespace torchrand::TR_TARGET
