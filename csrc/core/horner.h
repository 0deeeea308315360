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

// From an estimate of 1 / b, by a step of Newton's method and Markstein's correction.
TR_INLINE float refined_quotient(float a, float b, float estimate) {
  const float reciprocal = ::fmaf(estimate, ::fmaf(-b, estimate, 1), estimate);
  const float quotient = a * reciprocal;
  return ::fmaf(reciprocal, ::fmaf(-b, quotient, a), quotient);
}

// a / b, correctly rounded, where neither is near the ends of the range of exponents. On a GPU this
// is the compiler's own division without its test for those, which is a branch for each element.
// tests/kernels/test_kernels.py tries it on every pair that occurs.
template <class V>
TR_INLINE V moderate_quotient(V a, V b) {
#ifdef __CUDA_ARCH__
  if constexpr (kIsFloat<V>) {
    float estimate;
    // tools/cuda_check.py knows this one inexact instruction by its register's name.
    asm("{.reg .f32 to_refine; rcp.approx.ftz.f32 to_refine, %1; mov.f32 %0, to_refine;}"
        : "=f"(estimate)
        : "f"(b));
    return refined_quotient(a, b, estimate);
  } else
#endif
    return a / b;
}

// value * scale. The caller can take the scale off the chain.
template <class T>
struct Quotient {
  Lanes<T> value;
  T scale;
};

}  // namespace torchrand::TR_TARGET
