// The standard normal law's quantile and tail.
#pragma once

#include "core/maths.h"

namespace torchrand::TR_TARGET {

// The quantile at u, given as centre = 2 u - 1 and tail = min(u, 1 - u) >= 2^-124, which keep
// their precision near the middle and the ends. finer() gives the tail again, and is asked only
// when that is small. The change of variable is from Giles, "Approximating the erfinv function",
// 2011.
template <class T, class Finer>
TR_INLINE Lanes<T> probit(Lanes<T> centre, Same<Lanes<T>> tail, Finer finer) {
  const auto depth = [] TR_LAMBDA(Lanes<T> q) { return -log(reduce<2>(fma(-q, q, q))); };
  auto w = depth(tail), ratio = probit_centre(w);
  if (TR_RARELY(any(w > T(6.25)))) {
    const auto far = any(w > T(10));  // a tail below 2^-17 is past that
    if (far) w = depth(finer());
    const auto root = sqrt(w);
    ratio = select(w > T(6.25), probit_tail(root), ratio);
    if (far) ratio = select(w > T(16), probit_far_tail(root), ratio);
  }
  return centre * ratio;
}

template <class T>
TR_INLINE Lanes<T> probit(Lanes<T> centre, Same<Lanes<T>> tail) {
  return probit(centre, tail, [&] { return tail; });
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
