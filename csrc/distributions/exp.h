// Our own exp, for softmax and the sums of a choice with replacement. It draws nothing.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

struct Exp : Sampler<double, 0, 1> {
  static constexpr char kName[] = "exp";
  static constexpr int kWords = 0;

  TR_INLINE explicit Exp(const Format&) {}
  TR_INLINE Doubles sample(auto&, Doubles x) const { return select(x == x, exp(x), x); }
};

}  // namespace torchrand::TR_TARGET
