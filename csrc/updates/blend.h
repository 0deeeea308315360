// A weighted sum of two tensors. It is a moving average's update, and the linear steps of any
// optimiser: scaling, adding and interpolating.
#pragma once

#include "core/update.h"
#include "distributions/rounding.h"

namespace torchrand::TR_TARGET {

template <class T>
struct RoundToHalf : StochasticRound<T> {
  using StochasticRound<T>::StochasticRound;

  TR_INLINE Lanes<T> sample(auto& column, Lanes<T> x) const {
    const bool is_bfloat16 = this->format.largest > 0x1p16;
    if (is_bfloat16) return RoundToBFloat16(this->format).sample(column, x);
    return StochasticRound<T>::sample(column, x);
  }
};

// x_weight * x + y_weight * y, where an interpolation has y - x in place of y.
template <class T>
struct Blend : Update<T, 2> {
  using Rounding = RoundToHalf<T>;
  Key key;
  T x_weight, y_weight;
  bool is_lerp;

  TR_INLINE Blend(const ListNumbers& shared, const TensorNumbers& own)
      : key(own.key),
        x_weight(T(shared.blend.x_weight)),
        y_weight(T(shared.blend.y_weight)),
        is_lerp(shared.blend.is_lerp) {}

  TR_INLINE Key rounding_key(int) const { return key; }

  TR_INLINE void step(Lanes<T> (&x)[2]) const {
    const auto scaled = x[0] * x_weight;
    // With a weight of 0, an infinite y must not give NaN.
    x[0] = y_weight == 0 ? scaled : fma(is_lerp ? x[1] - x[0] : x[1], y_weight, scaled);
  }
};

}  // namespace torchrand::TR_TARGET
