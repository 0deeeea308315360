// Every dropout: `dropped` with probability p, else scale * input + shift.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

template <class T>
struct Dropout : CoinSampler<T, 4, 1> {
  static constexpr char kName[] = "dropout";
  static constexpr bool kSpeculative = true;
  Coin<double> coin;
  Lanes<T> scale, shift, dropped;

  TR_INLINE static Mask<double> valid(const Format&, Doubles p, Doubles scale, Doubles shift,
                                      Doubles dropped) {
    return is_probability(p) && is_finite<T>(scale) && is_finite<T>(shift) && dropped == dropped;
  }

  TR_INLINE Dropout(const Format&, Doubles p, Doubles scale, Doubles shift, Doubles dropped)
      : coin(p), scale(convert<T>(scale)), shift(convert<T>(shift)), dropped(convert<T>(dropped)) {}

  TR_INLINE Lanes<T> sample(auto& column, Lanes<T> input) const {
    return select(coin.flip(column), dropped, fma(input, scale, shift));
  }
};

}  // namespace torchrand::TR_TARGET
