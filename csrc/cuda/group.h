// A thread's share of the work: a group of elements that are consecutive along one axis, and so
// share Philox blocks where that axis follows the stream.
#pragma once

#include "core/axes.h"
#include "core/sampler.h"

namespace torchrand::TR_TARGET {

TR_INLINE Block<uint32_t> block_at(uint64_t seed, uint64_t block, uint32_t word, Tag tag) {
  return philox<uint32_t>({uint32_t(block), uint32_t(block >> 32), word, tag}, uint32_t(seed),
                          uint32_t(seed >> 32));
}

TR_INLINE uint32_t word_of(const Block<uint32_t>& x, unsigned i) {
  return i < 2 ? (i == 0 ? x.a : x.b) : (i == 2 ? x.c : x.d);
}
TR_INLINE uint32_t halfword_of(const Block<uint32_t>& x, unsigned i) {
  return i % 2 ? word_of(x, i / 2) >> 16 : word_of(x, i / 2) & 0xFFFF;
}

// These use one word of a block, and are for what few elements need.
TR_OUTLINE uint32_t lone_word(Place at, uint32_t j) {
  return word_of(block_at(at.seed, at.position / 4, j, kTagWords), at.position % 4);
}
TR_OUTLINE uint32_t lone_halfword(Place at) {
  return halfword_of(block_at(at.seed, at.position / 8, 0, kTagHalfwords), at.position % 8);
}

// The fewest elements that use up the sampler's blocks.
template <class S>
constexpr int kBlockElements = S::kFlips ? 8 : 4;

// One element's column, with the words that were computed ahead.
template <class S>
struct Column {
  uint32_t common[S::kWords + 1];  // the last is the halfword
  Place at;
  uint32_t first_word;

  TR_INLINE uint32_t word(int j) {
    return j < S::kWords ? common[j] : lone_word(at, first_word + j);
  }
  TR_INLINE uint32_t rare(int j) { return lone_word(at, first_word + kCommonWords + j); }
  TR_INLINE uint32_t halfword() { return common[S::kWords]; }

  TR_INLINE static Column alone(Place at, int attempt = 0) {
    Column column{{}, at, uint32_t(attempt * kAttemptWords)};
    TR_UNROLL
    for (int j = 0; j != S::kWords; ++j) column.common[j] = lone_word(at, column.first_word + j);
    if constexpr (S::kFlips) column.common[S::kWords] = lone_halfword(at);
    return column;
  }
};

// The columns of N elements. They stay in registers, so they are indexed by constants or shifted.
template <class S, int N>
struct Columns {
  uint32_t common[N][S::kWords + 1] = {};

  TR_INLINE static bool is_aligned(Place first) { return first.position % kBlockElements<S> == 0; }

  // For consecutive positions from an aligned one.
  TR_INLINE void share_blocks(Place first) {
    TR_UNROLL
    for (int i = 0; i < N; i += 4) {
      TR_UNROLL
      for (int j = 0; j != S::kWords; ++j) {
        const auto x = block_at(first.seed, (first.position + i) / 4, j, kTagWords);
        TR_UNROLL
        for (int k = 0; k < 4; ++k) common[i + k][j] = word_of(x, k);
      }
    }
    if constexpr (S::kFlips) {
      TR_UNROLL
      for (int i = 0; i < N; i += 8) {
        const auto x = block_at(first.seed, (first.position + i) / 8, 0, kTagHalfwords);
        TR_UNROLL
        for (int k = 0; k < 8; ++k) common[i + k][S::kWords] = halfword_of(x, k);
      }
    }
  }

  // Drops the first column, and appends one.
  TR_INLINE void shift(const Column<S>& last) {
    TR_UNROLL
    for (int i = 0; i < N; ++i) {
      TR_UNROLL
      for (int j = 0; j <= S::kWords; ++j) {
        common[i][j] = i + 1 < N ? common[(i + 1) % N][j] : last.common[j];
      }
    }
  }

  TR_INLINE Column<S> column(int i, Place at) const {
    Column<S> result{{}, at, 0};
    TR_UNROLL
    for (int j = 0; j <= S::kWords; ++j) result.common[j] = common[i][j];
    return result;
  }
};

// Groups are numbered along the output's memory, so that neighbouring threads touch neighbouring
// elements even when a group lies across it.
struct Groups {
  int axis, length;
  int64_t count;

  static Groups along(const Work& work, int axis, int length) {
    Groups groups{axis, length, 1};
    for (int i = 0; i < work.axes; ++i) groups.count *= groups.steps(work, i);
    return groups;
  }

  TR_INLINE int64_t steps(const Work& work, int i) const {
    return i == axis ? (work.axis[i].size + length - 1) / length : work.axis[i].size;
  }
};

// Where a group starts in each operand, and how many elements it has.
struct Location {
  int64_t at[kOperands] = {};
  int size = 0;

  template <int N>
  TR_INLINE static Location of(const Work& work, int axis, uint64_t group) {
    Location found;
    for (int i = 0; i < work.axes; ++i) {
      const uint64_t steps = Groups{axis, N, 0}.steps(work, i);
      const uint64_t outer = group < steps ? 0 : group / steps;
      int64_t index = group - outer * steps;
      if (i == axis) index *= N, found.size = int(min(work.axis[i].size - index, N));
      found.move(work.axis[i], index);
      group = outer;
    }
    return found;
  }

  TR_INLINE void move(const Axis& axis, int64_t steps) {
    TR_UNROLL
    for (int i = 0; i < kOperands; ++i) at[i] += steps * axis.stride[i];
  }

  TR_INLINE Place place(const Work& work) const { return place_at(work, at[kKey], at[kPosition]); }
};

}  // namespace torchrand::TR_TARGET
