// 1 with probability p, else 0.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

struct Bernoulli : CoinSampler<float, 1> {
  static constexpr char kName[] = "bernoulli";
  static constexpr bool kSpeculative = true;
  Coin<double> coin;

  TR_INLINE static Mask<double> valid(auto& check, Doubles p) {
    return is_probability(check, 0, p);
  }
  TR_INLINE Bernoulli(const Format&, auto p) : coin(p) {}

  TR_INLINE Lanes<float> sample(auto& column) const {
    return select(coin.flip(column), Lanes<float>(1.0f), 0.0f);
  }
};

// The same coins as the bits of words, the first position's lowest. Along the last two dimensions,
// a word is left unwritten if it starts more than `reach` positions to the right of the diagonal.
struct PackedBernoulli : Bernoulli {
  static constexpr char kName[] = "packed_bernoulli";
  static constexpr bool kPacks = true;
  static constexpr int kParams = 2;

  TR_INLINE static Mask<double> valid(auto& check, Doubles p, Doubles reach) {
    return Bernoulli::valid(check, p) && check(1, "be a whole number", reach == floor(reach));
  }
  TR_INLINE PackedBernoulli(const Format& format, Doubles p, Doubles) : Bernoulli(format, p) {}
};

}  // namespace torchrand::TR_TARGET
