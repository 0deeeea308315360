// One half of a key's child. The parent is hashed under the tag first, and the children are indexed
// from that hash, so that keys with neighbouring offsets share none. No word of the column is used.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

struct ChildKey : Sampler<int64_t, 4> {
  static constexpr char kName[] = "child_key";
  static constexpr int kWords = 0;
  using Param = int64_t;
  using Integers = Lanes<int64_t>;
  Integers half;

  // `part` is twice the tag, plus 0 for the child's seed or 1 for its offset.
  TR_INLINE static Mask<double> valid(auto& check, Integers, Integers, Integers, Integers part) {
    return check(3, "name a tag and a half", part >= 2 * kTagSplit && part <= 2 * kTagFoldIn + 1);
  }

  TR_INLINE ChildKey(const Format&, Integers seed, Integers offset, Integers index, Integers part) {
    using Wide = Lanes<uint64_t>;
    const auto s = reinterpret<uint64_t>(seed), o = reinterpret<uint64_t>(offset);
    const auto i = reinterpret<uint64_t>(index), tag = reinterpret<uint64_t>(part) >> 1;
    const auto hash = philox<Wide>({o, o >> 32, 0u, tag}, s, s >> 32);
    const auto child = philox<Wide>({i, i >> 32, hash.c, hash.d}, hash.a, hash.b);
    half = reinterpret<int64_t>(select((part & 1) == 0, child.b << 32 | (child.a & 0xFFFFFFFFu),
                                       child.d << 32 | (child.c & 0xFFFFFFF8u)));
  }

  TR_INLINE Integers sample(auto&) const { return half; }
};

}  // namespace torchrand::TR_TARGET
