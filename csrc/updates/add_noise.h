// A weighted sum of normal draws, each from a key of its own, added to a tensor in order.
#pragma once

#include "core/update.h"
#include "distributions/rounding.h"

namespace torchrand::TR_TARGET {

template <class T>
struct NoiseTerm : Sampler<T, 1, 1> {
  T scale;

  TR_INLINE explicit NoiseTerm(double scale) : scale(T(scale)) {}

  TR_INLINE Lanes<T> sample(auto& column, Lanes<T> sum) const {
    return sum + draw_normal<T>(column) * scale;
  }
};

template <class T>
struct AddNoise : Update<T, 1> {
  using Term = NoiseTerm<T>;
  using Rounding = StochasticRound<T>;
  const Key* keys;

  TR_INLINE AddNoise(const ListNumbers&, const TensorNumbers& own) : keys(own.term_keys) {}

  // A coin takes the halfwords of a stream, which the first term leaves unused.
  TR_INLINE Key rounding_key(int) const { return keys[0]; }
};

}  // namespace torchrand::TR_TARGET
