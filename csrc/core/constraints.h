// What samplers require of their parameters. Each requirement is stated once, as
//
//   check(parameter, needs, holds)
//
// where `holds` is the test, and `needs` completes the error's sentence "<parameter> must ...". The
// kernels keep only the test. Python asks for the words, and fills in {dtype}, the {least} and
// the {end} of the integers that the dtype holds exactly, and {i} for the name and value of
// parameter i.
#pragma once

#include "core/format.h"

namespace torchrand::TR_TARGET {

// The `check` of a kernel.
struct TestOnly {
  const Format& format;

  TR_INLINE Mask<double> operator()(int, const char*, Mask<double> holds) const { return holds; }
};

TR_INLINE Mask<double> is_probability(auto& check, int parameter, Doubles p) {
  return check(parameter, "be in [0, 1]", p >= 0.0 && p <= 1.0);
}

// In the next three, a kernel of type T must be able to hold the number, or the rate's reciprocal.

template <class T>
TR_INLINE Mask<double> is_finite(auto& check, int parameter, auto x) {
  const char* needs = kIsFloat<T> ? "be finite, and in float32's range" : "be finite";
  return check(parameter, needs, abs(x) <= double(kLargest<T>));
}

template <class T>
TR_INLINE Mask<double> is_scale(auto& check, int parameter, auto x) {
  return check(parameter, "be finite and not negative", x >= 0.0) &&
         is_finite<T>(check, parameter, x);
}

template <class T>
TR_INLINE Mask<double> is_rate(auto& check, int parameter, Doubles x) {
  const char* needs = kIsFloat<T> ? "be finite and positive (at least 2**-126 for {dtype})"
                                  : "be finite and positive (at least 2**-1022)";
  return check(parameter, needs, x >= double(kSmallestNormal<T>) && x < kInfinity);
}

}  // namespace torchrand::TR_TARGET
