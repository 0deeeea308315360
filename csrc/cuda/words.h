// A thread's random words, which it computes a block at a time and keeps in registers.
#pragma once

#include "core/axes.h"
#include "core/sampler.h"

namespace torchrand::TR_TARGET {

// The keys of Philox's rounds.
struct RoundKeys {
  uint32_t key[kPhiloxRounds][2];

  TR_INLINE RoundKeys(uint64_t seed) {
    TR_UNROLL
    for (uint32_t i = 0; i < kPhiloxRounds; ++i)
      key[i][0] = uint32_t(seed) + i * kKeyStep0, key[i][1] = uint32_t(seed >> 32) + i * kKeyStep1;
  }

  // For a loop, in which the compiler would save their registers and add them up on every turn.
  TR_INLINE static RoundKeys held(uint64_t seed) {
    RoundKeys keys(seed);
    TR_UNROLL
    for (auto& pair : keys.key) pair[0] = opaque(pair[0]), pair[1] = opaque(pair[1]);
    return keys;
  }
};

TR_INLINE Block<uint32_t> block_at(const RoundKeys& keys, uint64_t block, uint32_t word, Tag tag) {
  Block<uint32_t> x{uint32_t(block), uint32_t(block >> 32), word, tag};
  TR_UNROLL
  for (const auto& key : keys.key) {
    const uint64_t p = multiply_words(x.a, kMultiplier0), q = multiply_words(x.c, kMultiplier1);
    x = {uint32_t(q >> 32) ^ x.b ^ key[0], uint32_t(q), uint32_t(p >> 32) ^ x.d ^ key[1],
         uint32_t(p)};
  }
  return x;
}

// An index that is no constant would put an array in memory, so these select instead.
TR_INLINE uint32_t word_of(const Block<uint32_t>& x, unsigned i) {
  return i & 2 ? (i & 1 ? x.d : x.c) : (i & 1 ? x.b : x.a);
}
TR_INLINE uint32_t halfword_of(const Block<uint32_t>& x, unsigned i) {
  return i & 1 ? word_of(x, i / 2) >> 16 : word_of(x, i / 2) & 0xFFFF;
}

// This uses one word of a block, and is for what few elements need.
TR_OUTLINE uint32_t lone_word(Place at, uint32_t j) {
  return word_of(block_at(at.seed, at.position / 4, j, kTagWords), at.position % 4);
}

// A block holds a word for each of 4 positions, or a halfword for each of 8.
template <Tag T>
constexpr unsigned kBlockPositions = T == kTagHalfwords ? 8 : 4;

// The words, or halfwords, of the positions from `first`, which lie in two blocks. With `repeats`,
// the first position's stands in every place.
template <Tag T>
TR_OUTLINE Block<uint32_t> shifted_block(Place first, uint32_t j, bool repeats) {
  constexpr unsigned kPositions = kBlockPositions<T>;
  const unsigned skipped = first.position % kPositions;
  const auto low = block_at(first.seed, first.position / kPositions, j, T);
  if (repeats) {
    const uint32_t word =
        T == kTagHalfwords ? halfword_of(low, skipped) * 0x10001 : word_of(low, skipped);
    return {word, word, word, word};
  }
  const auto high = block_at(first.seed, (first.position + kPositions) / kPositions, j, T);
  const unsigned bits = skipped * 128 / kPositions, words = bits / 32;
  const uint32_t from[] = {word_of(low, words), word_of({low.b, low.c, low.d, high.a}, words),
                           word_of({low.c, low.d, high.a, high.b}, words),
                           word_of({low.d, high.a, high.b, high.c}, words), word_of(high, words)};
  const auto at = [&](int i) {
    return uint32_t((uint64_t{from[i + 1]} << 32 | from[i]) >> bits % 32);
  };
  return {at(0), at(1), at(2), at(3)};
}

// One element's column, with the words that were computed ahead.
template <class S>
struct Column {
  static_assert(!S::kFlips || S::kWords == 0);
  static constexpr Tag kTag = S::kFlips ? kTagHalfwords : kTagWords;
  static constexpr int kAhead = S::kFlips ? 1 : S::kWords;

  uint32_t common[kAhead + 1];  // one is spare, since an array cannot be empty
  Place at;
  uint32_t first_word;

  TR_INLINE uint32_t word(int j) {
    return j < S::kWords ? common[j] : lone_word(at, first_word + j);
  }
  TR_INLINE uint32_t rare(int j) { return lone_word(at, first_word + kCommonWords + j); }
  TR_INLINE uint32_t halfword() { return common[0]; }

  // Moves on to the words of the next attempt.
  TR_INLINE void retry() {
    first_word += kAttemptWords;
    TR_UNROLL
    for (int j = 0; j != S::kWords; ++j) common[j] = lone_word(at, first_word + j);
  }
};

// A column with which a sampler takes no rare branch. A group of these is straight code, which
// overlaps well, and one test then says whether any of them must be drawn again.
template <class S>
struct SpeculativeColumn : Column<S> {
  bool is_spoilt = false;
};

// The fewest elements that use up the sampler's blocks.
template <class S>
constexpr int kBlockElements = kBlockPositions<Column<S>::kTag>;

// The columns of kBlockElements consecutive positions.
template <class S>
struct Columns {
  static constexpr Tag kTag = Column<S>::kTag;
  Block<uint32_t> blocks[Column<S>::kAhead + 1];

  TR_INLINE void set_aligned(const RoundKeys& keys, Place first) {
    TR_UNROLL
    for (int j = 0; j != Column<S>::kAhead; ++j)
      blocks[j] = block_at(keys, first.position / kBlockElements<S>, j, kTag);
  }

  // From any position. With `repeats`, every column is that position's.
  TR_INLINE void set_shifted(Place first, bool repeats) {
    TR_UNROLL
    for (int j = 0; j != Column<S>::kAhead; ++j) blocks[j] = shifted_block<kTag>(first, j, repeats);
  }

  TR_INLINE void set(Place first) {
    if (TR_RARELY(first.position % kBlockElements<S>)) set_shifted(first, false);
    else set_aligned(first.seed, first);
  }

  // Column i mod kBlockElements, whose place is `at`.
  TR_INLINE Column<S> column(unsigned i, Place at) const {
    Column<S> result{{}, at, 0};
    TR_UNROLL
    for (int j = 0; j != Column<S>::kAhead; ++j)
      result.common[j] = S::kFlips ? halfword_of(blocks[j], i) : word_of(blocks[j], i);
    return result;
  }
};

// The columns of a group of N elements, whose positions are consecutive or else all the same.
template <class S, int N>
struct GroupColumns {
  static constexpr int kEach = kBlockElements<S>;
  Columns<S> columns[(N + kEach - 1) / kEach];

  TR_INLINE static bool is_aligned(Place first) { return first.position % min(N, kEach) == 0; }

  // `step` is from one element's position to the next. `aligned` means that it is 1, and that
  // is_aligned(first).
  TR_INLINE void set(const RoundKeys& keys, Place first, int step, bool aligned) {
    if (TR_RARELY(!aligned)) {
      TR_UNROLL
      for (int i = 0; i < N; i += kEach) {
        if (i && !step) columns[i / kEach] = columns[0];
        else columns[i / kEach].set_shifted(first.after(i), !step);
      }
    } else {
      TR_UNROLL
      for (int i = 0; i < N; i += kEach) columns[i / kEach].set_aligned(keys, first.after(i));
      Block<uint32_t>& x = columns[0].blocks[0];
      if (N < kEach && first.position & N) x.a = x.c, x.b = x.d;  // it is a block's second half
    }
  }

  TR_INLINE Column<S> column(int i, Place at) const { return columns[i / kEach].column(i, at); }
};

}  // namespace torchrand::TR_TARGET
