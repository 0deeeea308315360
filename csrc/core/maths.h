// Elementary functions from exactly rounded operations alone, so that every target gives the same
// bits. docs/accuracy.md states their errors.
#pragma once

#include <limits>

#include "core/polynomials.h"

namespace torchrand::TR_TARGET {

using Doubles = Lanes<double>;
using Words = Lanes<uint32_t>;

constexpr double kInfinity = HUGE_VAL;
template <class T>
constexpr int kMantissaBits = kIsFloat<T> ? 23 : 52;
template <class T>
constexpr int kExponentBias = kIsFloat<T> ? 127 : 1023;
template <class T>
constexpr T kLargest = std::numeric_limits<T>::max();
template <class T>
constexpr T kSmallestNormal = std::numeric_limits<T>::min();
template <class T>
constexpr T kLog2 = T(0.6931471805599453094);

// Adding this rounds a small number to an integer, and leaves that in the sum's low bits.
template <class T>
constexpr T kRounder = T(int64_t{3} << (kMantissaBits<T> - 1));

template <class T>
TR_INLINE Lanes<T> clamp(Lanes<T> x, Same<Lanes<T>> low, Same<Lanes<T>> high) {
  return min(max(x, low), high);
}

template <class T>
TR_INLINE Lanes<T> with_sign_of(Lanes<T> sign, Same<Lanes<T>> magnitude) {
  using U = Unsigned<T>;
  const auto bit = reinterpret<U>(sign) & (U{1} << (8 * sizeof(T) - 1));
  return reinterpret<T>(reinterpret<U>(magnitude) | bit);
}

// x as the kernel's type. What is too large for it becomes its largest number.
template <class T>
TR_INLINE Lanes<T> narrow(Doubles x) {
  return convert<T>(clamp(x, -double(kLargest<T>), double(kLargest<T>)));
}

// x = 2^exponent (1 + fraction), with 1 + fraction in [sqrt(1/2), sqrt(2)).
template <class T>
struct Reduced {
  Lanes<T> exponent, fraction;
};

// Of x times 2^Scale.
template <int Scale = 0, class T>
TR_INLINE Reduced<T> reduce(Lanes<T> x) {
  using U = Unsigned<T>;
  constexpr U kRootHalf = U(kIsFloat<T> ? 0x3F3504F3 : 0x3FE6A09E667F3BCD);
  constexpr U kMantissa = (U{1} << kMantissaBits<T>)-1;
  const auto shifted = reinterpret<U>(x) - (kRootHalf - (U{Scale} << kMantissaBits<T>));
  const auto fraction = reinterpret<T>((shifted & kMantissa) + kRootHalf) - T(1);
  if constexpr (kIsFloat<T>) {
    return {convert<T>(reinterpret<int32_t>(shifted) >> 23), fraction};
  } else {  // AVX2 can neither shift nor convert a signed 64-bit lane
    const auto biased = (shifted + (U{1024} << 52)) >> 52;
    return {reinterpret<T>(biased | reinterpret<U>(0x1p52)) - (0x1p52 + 1024), fraction};
  }
}

template <class T>
TR_INLINE Lanes<T> log(Reduced<T> x) {
  const auto f = x.fraction;
  if constexpr (kIsFloat<T>) {
    return fma(x.exponent, kLog2<T>, fma(log1p_series(f), f * f, f));
  } else {  // log(1 + f) = 2 atanh(s), and 2 s = f - s f
    const auto s = f / (f + 2.0), square = s * s;
    return fma(x.exponent, kLog2<T>, fma(s, fma(atanh_series(square), square, -f), f));
  }
}

// For a positive normal x.
template <class T>
TR_INLINE Lanes<T> log(Lanes<T> x) {
  return log(reduce(x));
}

// For x > -1.
template <class T>
TR_INLINE Lanes<T> log1p(Lanes<T> x) {
  auto parts = reduce(x + T(1));
  parts.fraction = select(parts.exponent == T(0), x, parts.fraction);
  return log(parts);
}

// exp(x) = 2^k (1 + excess), where `rounded` is k + kRounder.
template <class T>
struct Power {
  Lanes<T> rounded, excess;
};

template <class T>
TR_INLINE Power<T> power(Lanes<T> x) {
  constexpr T kLog2Rest = T(kIsFloat<T> ? -1.904654299957768e-9 : 2.3190468138462996e-17);
  const auto rounded = fma(x, T(1.4426950408889634074), kRounder<T>), k = rounded - kRounder<T>;
  const auto r = fma(k, -kLog2Rest, fma(k, -kLog2<T>, x));
  return {rounded, fma(exp_series(r), r * r, r)};
}

// 2^k from k + kRounder, for k in the normal range.
template <class T>
TR_INLINE Lanes<T> two_to(Lanes<T> rounded) {
  return reinterpret<T>((reinterpret<Unsigned<T>>(rounded) + kExponentBias<T>) << kMantissaBits<T>);
}

template <class T>
TR_INLINE Mask<T> is_extreme(Lanes<T> x) {
  return abs(x) > T(kIsFloat<T> ? 87 : 708);
}

// Where the result is a normal number, whose exponent k can be added to.
template <class T>
TR_INLINE Lanes<T> usual_exp(Lanes<T> x) {
  using U = Unsigned<T>;
  const auto p = power(x);
  const auto shift = reinterpret<U>(p.rounded) << kMantissaBits<T>;
  return reinterpret<T>(reinterpret<U>(p.excess + T(1)) + shift);
}

template <class T>
TR_APART Lanes<T> extreme_exp(Lanes<T> x) {
  constexpr T kBeyond = kIsFloat<T> ? 105 : 750;
  const auto p = power(clamp(x, -kBeyond, kBeyond));
  const auto step = with_sign_of(x, T(64));
  const auto scaled = (p.excess + T(1)) * two_to(p.rounded - step) * two_to(step + kRounder<T>);
  return select(is_extreme<T>(x), scaled, usual_exp<T>(x));
}

// For any x but NaN. Results overflow, and underflow through the subnormals.
template <class T>
TR_INLINE Lanes<T> exp(Lanes<T> x) {
  return TR_RARELY(any(is_extreme<T>(x))) ? extreme_exp<T>(x) : usual_exp<T>(x);
}

// exp(x) - 1, for x <= 0.
TR_INLINE Doubles expm1(Doubles x) {
  const auto p = power(max(x, -700.0));
  const auto scale = two_to(p.rounded);
  return fma(p.excess, scale, scale - 1.0);
}

// sin(pi x), for |x| <= 1/2.
template <class T>
TR_INLINE Lanes<T> sinpi(Lanes<T> x) {
  return x * sinpi_series(x * x);
}

// log gamma(n) - ((n - 1/2) log n - n + log(2 pi) / 2), for n >= 1.
template <class T>
TR_INLINE Lanes<T> stirling_error(Lanes<T> n) {
  const auto reciprocal = T(1) / n;
  return reciprocal * stirling_series(reciprocal);
}

}  // namespace torchrand::TR_TARGET
