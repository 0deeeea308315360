// Evaluates polynomials, whose coefficients start with the constant. One chain of multiply-adds
// would wait on itself, so each form has two.
#pragma once

namespace torchrand::TR_TARGET {

// c[First] + c[First + Step] x + c[First + 2 Step] x^2 + ...
template <int First, int Step, class T, int N>
TR_INLINE Lanes<T> horner(Lanes<T> x, const T (&c)[N]) {
  if constexpr (First + Step >= N) return c[First];
  else return fma(horner<First + Step, Step>(x, c), x, c[First]);
}

template <class T, int N>
TR_INLINE Lanes<T> polynomial(Lanes<T> x, const T (&c)[N]) {
  const auto square = x * x;
  return fma(horner<1, 2>(square, c), x, horner<0, 2>(square, c));
}

// With a further, leading coefficient of 1. These come in pairs.
template <int First = 0, class T, int N>
TR_INLINE Lanes<T> monic(Lanes<T> x, const T (&c)[N]) {
  if constexpr (First + 1 == N) return x + c[First];
  else return fma(monic<First + 1>(x, c), x, c[First]);
}

// value * scale. The caller can take the scale off the chain.
template <class T>
struct Quotient {
  Lanes<T> value;
  T scale;
};

}  // namespace torchrand::TR_TARGET
