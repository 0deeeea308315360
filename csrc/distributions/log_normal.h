// The exponential of a normal.
#pragma once

#include "distributions/normal.h"

namespace torchrand::TR_TARGET {

template <class T>
struct LogNormal : Normal<T> {
  static constexpr char kName[] = "log_normal";

  TR_INLINE LogNormal(const Format& format, auto mean, auto std) : Normal<T>(format, mean, std) {
    this->support = Support<T>::positive(format);
  }

  TR_INLINE Lanes<T> sample(auto& column) const {
    return fma(draw_normal<T>(column), this->scale, this->location);
  }
  TR_INLINE Lanes<T> finish(Lanes<T> x) const { return this->support.keep(exp(x)); }
};

}  // namespace torchrand::TR_TARGET
