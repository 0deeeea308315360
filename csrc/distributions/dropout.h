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

  TR_INLINE static Mask<double> valid(auto& check, Doubles p, Doubles scale, Doubles shift,
                                      Doubles dropped) {
    return is_probability(check, 0, p) && is_finite<T>(check, 1, scale) &&
           is_finite<T>(check, 2, shift) && check(3, "be a number", dropped == dropped);
  }

  TR_INLINE Dropout(const Format&, Doubles p, Doubles scale, Doubles shift, Doubles dropped)
      : coin(p), scale(convert<T>(scale)), shift(convert<T>(shift)), dropped(convert<T>(dropped)) {}

  TR_INLINE Lanes<T> sample(auto& column, Lanes<T> input) const {
    return select(coin.flip(column), dropped, fma(input, scale, shift));
  }
};

}  // namespace torchrand::TR_TARGET
