// Gaussian noise and dropout, merge and dropout_add: the random changes to a tensor beside dropout.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

// residual + dropout(input), rounded as the two steps would be in T.
template <class T>
struct DropoutAdd : CoinSampler<T, 2, 2> {
  static constexpr char kName[] = "dropout_add";
  static constexpr bool kSpeculative = true;
  Coin<double> coin;
  Lanes<T> scale;

  TR_INLINE static Mask<double> valid(auto& check, Doubles p, Doubles scale) {
    return is_probability(check, 0, p) && is_finite<T>(check, 1, scale);
  }
  TR_INLINE DropoutAdd(const Format&, Doubles p, Doubles scale)
      : coin(p), scale(convert<T>(scale)) {}

  TR_INLINE Lanes<T> sample(auto& column, Lanes<T> input, Lanes<T> residual) const {
    return residual + select(coin.flip(column), Lanes<T>(T(0)), input * scale);
  }
};

// `other` with probability p, else `input`.
template <class T>
struct Merge : CoinSampler<T, 1, 2> {
  static constexpr char kName[] = "merge";
  static constexpr bool kSpeculative = true;
  Coin<double> coin;

  TR_INLINE static Mask<double> valid(auto& check, Doubles p) {
    return is_probability(check, 0, p);
  }
  TR_INLINE Merge(const Format&, Doubles p) : coin(p) {}

  TR_INLINE Lanes<T> sample(auto& column, Lanes<T> input, Lanes<T> other) const {
    return select(coin.flip(column), other, input);
  }
};

// input * N(1, std), or input + N(0, std).
template <class T>
struct GaussianNoise : Sampler<T, 2, 1> {
  static constexpr char kName[] = "gaussian_noise";
  Lanes<T> std;
  Mask<T> multiplies;

  TR_INLINE static Mask<double> valid(auto& check, Doubles std, Doubles) {
    return is_scale<T>(check, 0, std);
  }
  TR_INLINE GaussianNoise(const Format&, Doubles std, Doubles multiplies)
      : std(convert<T>(std)), multiplies(multiplies > 0.0) {}

  TR_INLINE Lanes<T> sample(auto& column, Lanes<T> input) const {
    const auto z = draw_normal<T>(column);
    return select(multiplies, input * fma(z, std, T(1)), input + z * std);
  }
};

}  // namespace torchrand::TR_TARGET
