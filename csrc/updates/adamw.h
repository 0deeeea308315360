// A step of AdamW (Loshchilov and Hutter, "Decoupled weight decay regularization", 2019).
#pragma once

#include "core/update.h"
#include "distributions/rounding.h"

namespace torchrand::TR_TARGET {

template <class T>
struct AdamW : Update<T, 4> {
  enum Values { kWeight, kGradient, kMean, kSquare };
  using Rounding = RoundToBFloat16;
  Key key;
  T sign, decay, mean_rate, square_rate, epsilon, step_size, root_correction;

  TR_INLINE AdamW(const ListNumbers& shared, const TensorNumbers& own)
      : key(own.key),
        sign(T(shared.adamw.sign)),
        decay(T(shared.adamw.decay)),
        mean_rate(T(shared.adamw.mean_rate)),
        square_rate(T(shared.adamw.square_rate)),
        epsilon(T(shared.adamw.epsilon)),
        step_size(T(own.step_size)),
        root_correction(T(own.root_correction)) {}

  TR_INLINE static constexpr bool writes(int value) { return value != kGradient; }
  TR_INLINE Key rounding_key(int value) const {
    return {key.seed, key.offset + (uint64_t(value) << 60)};
  }

  // The small rates are held, and not their complements, which float32 would round by far more.
  TR_INLINE void step(Lanes<T> (&x)[4]) const {
    const auto gradient = x[kGradient] * sign;
    x[kMean] = fma(gradient, mean_rate, fma(x[kMean], -mean_rate, x[kMean]));
    const auto finite = min(x[kSquare], kLargest<T>);  // an overflow stays infinite, as in torch
    x[kSquare] = fma(gradient * square_rate, gradient, fma(finite, -square_rate, x[kSquare]));
    const auto direction = x[kMean] / fma(sqrt(x[kSquare]), root_correction, epsilon);
    x[kWeight] = x[kWeight] - fma(direction, step_size, x[kWeight] * decay);
  }
};

}  // namespace torchrand::TR_TARGET
