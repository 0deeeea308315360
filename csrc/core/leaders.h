// Keeping the best of a race, in the order of the classes.
#pragma once

#include "core/scalar.h"
#include "core/work.h"

namespace torchrand::TR_TARGET {

TR_INLINE Leader no_leader() { return {-HUGE_VAL, 0}; }

// NaN counts as +inf, so that it is not lost.
TR_INLINE void challenge(Leader& leader, double score, int64_t index) {
  if (TR_RARELY(!(score <= leader.score))) leader = {min(score, HUGE_VAL), double(index)};
}

TR_INLINE Leader* leaders_at(const Work& work, int64_t at) {
  return reinterpret_cast<Leader*>(static_cast<double*>(work.data[kOut]) + at);
}

}  // namespace torchrand::TR_TARGET
