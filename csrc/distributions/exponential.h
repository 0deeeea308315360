// Exponential, as -log(u) / rate.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

template <class T>
struct Exponential : Sampler<T, 1> {
  static constexpr char kName[] = "exponential";
  static constexpr bool kSpeculative = true;
  Lanes<T> factor;
  Support<T> support;

  TR_INLINE static Mask<double> valid(auto& check, Doubles rate) {
    return is_rate<T>(check, 0, rate);
  }

  TR_INLINE Exponential(const Format& format, Doubles rate)
      : factor(convert<T>(-1.0 / rate)), support(Support<T>::positive(format)) {}

  TR_INLINE Lanes<T> sample(auto& column) const {
    return support.keep(log(draw_unit<T>(column)) * factor);
  }
};

}  // namespace torchrand::TR_TARGET
