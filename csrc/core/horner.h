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

template <class T, int M, int N>
TR_INLINE Lanes<T> quotient(Lanes<T> x, const T (&above)[M], const T (&below)[N]) {
  return horner<0, 1>(x, above) / horner<0, 1>(x, below);
}

}  // namespace torchrand::TR_TARGET
