// Where a random permutation of n > 256 things sends an index: a Feistel network on a grid of just
// over n cells, applied again while it lands past n (Black and Rogaway, "Ciphers with arbitrary
// finite domains", 2002). It adds rather than xors, which gives odd permutations too. All the
// indices of one permutation share a position, whose first four words are the network's key.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

struct Permutation : Sampler<double, 1, 1> {
  static constexpr char kName[] = "permutation";
  static constexpr int kWords = 4;
  static constexpr uint32_t kRounds = 24;
  Doubles n, width, per_width;  // the width is a power of two, and the height 16 to 2^15
  Words mask, height;

  TR_INLINE static Mask<double> valid(auto& check, Doubles n) {
    return check(0, "be above 256 and below 2**45", n > 256.0 && n < 0x1p45);
  }

  TR_INLINE Permutation(const Format&, Doubles n) : n(n) {
    const auto least = reinterpret<uint64_t>(max(sqrt(n), n * 0x1p-14));
    width = reinterpret<double>(least & 0x7FF0000000000000u);
    per_width = 1.0 / width;
    mask = to_word(width - 1.0);
    height = to_word(-floor(-n * per_width));
  }

  TR_INLINE static Words to_word(Doubles x) { return reinterpret<uint32_t>(convert<int32_t>(x)); }

  // The multipliers are those of Wellons' lowbias32.
  TR_INLINE static Words hash(Words x, Words key) {
    x = (x ^ key) * 0x7FEB352Du;
    return (x ^ (x >> 15)) * 0x846CA68Bu;
  }

  TR_INLINE Doubles encipher(auto& column, Doubles index) const {
    const auto row = floor(index * per_width);
    Words x = to_word(index - row * width), y = to_word(row);
    const Words key[] = {column.word(0), column.word(1), column.word(2), column.word(3)};
    for (uint32_t round = 0; round < kRounds; round += 4) {
      TR_UNROLL
      for (int j = 0; j < 4; j += 2) {
        const auto across = hash(y, key[j] + round * 0x9E3779B9u);
        x = (x + (across ^ (across >> 16))) & mask;
        y = y + (((hash(x, key[j + 1] + round * 0x9E3779B9u) >> 16) * height) >> 16);
        y = min(y, y - height);  // which wraps round if y is below it
      }
    }
    return fma(convert<double>(reinterpret<int32_t>(y)), width,
               convert<double>(reinterpret<int32_t>(x)));
  }

  TR_INLINE Doubles sample(auto& column, Doubles index) const {
    index = floor(clamp(index, 0.0, n - 1.0));  // from which the walk is sure to come back
    Mask<double> outside(true);
    do {
      index = select(outside, encipher(column, index), index);
      outside = index >= n;
    } while (any(outside));
    return index;
  }
};

}  // namespace torchrand::TR_TARGET
