// The raw stream: each position's first word.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

struct Bits : Sampler<int32_t, 0> {
  static constexpr char kName[] = "bits";

  TR_INLINE explicit Bits(const Format&) {}

  TR_INLINE Lanes<int32_t> sample(auto& column) const {
    return reinterpret<int32_t>(column.word(0));
  }
};

}  // namespace torchrand::TR_TARGET
