// Stochastic rounding: away from zero with probability exactly the fraction of the way there. The
// result is a value of the output's dtype, so storing it is exact. Finite values saturate.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

template <class T>
TR_INLINE Lanes<T> round_randomly(const Format& format, auto& column, Lanes<T> x) {
  const auto size = min(abs(x), T(format.largest)), step = format.spacing(size);
  const auto steps = format.in_steps(size), whole = floor(steps);
  const auto rounded = select(Coin<T>(steps - whole).flip(column), whole + T(1), whole) * step;
  return select(abs(x) <= kLargest<T>, with_sign_of(x, rounded), x);
}

template <class T>
struct StochasticRound : CoinSampler<T, 0, 1> {
  static constexpr char kName[] = "stochastic_round";
  Format format;

  TR_INLINE static Mask<double> valid(auto& check) {
    return check(
        0, "be a narrower floating dtype",
        Mask<double>(check.format.epsilon > 0 && check.format.largest <= double(kLargest<T>)));
  }
  TR_INLINE explicit StochasticRound(const Format& format) : format(format) {}

  TR_INLINE Lanes<T> sample(auto& column, Lanes<T> input) const {
    return round_randomly<T>(format, column, input);
  }
};

// The sum is taken in double, or a small update would be lost before it could be rounded.
struct StochasticAdd : CoinSampler<double, 1, 2> {
  static constexpr char kName[] = "stochastic_add";
  Format format;
  Doubles alpha;

  TR_INLINE static Mask<double> valid(auto& check, Doubles alpha) {
    return is_finite<double>(check, 0, alpha) && Mask<double>(check.format.epsilon > 0);
  }
  TR_INLINE StochasticAdd(const Format& format, Doubles alpha) : format(format), alpha(alpha) {}

  TR_INLINE Doubles sample(auto& column, Doubles input, Doubles other) const {
    return round_randomly<double>(format, column, fma(other, alpha, input));
  }
};

}  // namespace torchrand::TR_TARGET
