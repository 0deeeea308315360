// The standard normal distribution's quantile and tail.
#pragma once

#include "core/maths.h"

namespace torchrand::TR_TARGET {

// The quantile at u is a ratio times 2 u - 1. The ratio is a function of u (1 - u).
template <class T>
TR_INLINE Lanes<T> product_of(Lanes<T> tail) {
  return fma(-tail, tail, tail);
}

// Below this product lie the outer parts.
template <class T>
constexpr T kOuter = T(0x1p-11);

// A quotient costs less than a logarithm would, and serves all but one draw in a thousand.
template <class T>
TR_INLINE Lanes<T> inner_ratio(Lanes<T> product) {
  const auto excess = probit_centre(product);
  return fma(excess.value, fma(product, T(-4) * excess.scale, excess.scale),
             T(1.2533141373155002512));
}

// The change of variable is from Giles, "Approximating the erfinv function", 2011.
template <class T>
TR_INLINE Lanes<T> outer_ratio(Lanes<T> product) {
  const auto root = sqrt(-log(reduce<2>(product))), ratio = probit_tail(root);
  return any(root > T(4)) ? select(root > T(4), probit_far_tail(root), ratio) : ratio;
}

// The quantile at u, given as centre = 2 u - 1 and tail = min(u, 1 - u) >= 2^-124, which keep
// their precision near the middle and the ends.
template <class T>
TR_INLINE Lanes<T> probit(Lanes<T> centre, Same<Lanes<T>> tail) {
  const auto product = product_of<T>(tail);
  auto ratio = inner_ratio<T>(product);
  if (TR_RARELY(any_below(product, kOuter<T>)))
    ratio = select(product < kOuter<T>, outer_ratio<T>(product), ratio);
  return centre * ratio;
}

// Mills' ratio: the tail's mass over the density, for finite z >= 0.
TR_OUTLINE Doubles mills_ratio(Doubles z) {
  const auto reciprocal = 1.0 / (z + 4.0);
  return mills_series((z - 4.0) * reciprocal) * reciprocal;
}

// P(Z > |z|), and P(|Z| < |z|) with the sign of z.
struct Masses {
  Doubles tail, within;
};

TR_OUTLINE Masses normal_masses(Doubles z) {
  const auto size = min(abs(z), 40.0);
  const auto tail = exp(size * size * -0.5) * 0.3989422804014326779 * mills_ratio(size);
  const auto within = select(size < 0.5, size * erf_series(size * size), fma(tail, -2.0, 1.0));
  return {tail, with_sign_of(z, within)};
}

}  // namespace torchrand::TR_TARGET
