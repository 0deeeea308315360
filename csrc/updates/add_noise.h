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
  Key coins{};

  // The coins depend on every key and scale, so that a key which is used again brings new ones.
  TR_INLINE AddNoise(const ListNumbers& shared, const TensorNumbers& own) {
    TR_ROLLED
    for (int64_t i = 0; shared.is_stochastic && i < shared.terms; ++i) {
      const uint32_t scale = reinterpret<uint32_t>(float(shared.scales[i]));
      coins.seed = coins.seed * 0x9E3779B97F4A7C15u + own.term_keys[i].seed + scale;
    }
  }

  TR_INLINE Key rounding_key(int) const { return coins; }
};

}  // namespace torchrand::TR_TARGET
