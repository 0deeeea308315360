// Philox blocks in bulk: consecutive ones of a stream, or a list of any.
#pragma once

#include "core/philox.h"
#include "cpu/tiles.h"

namespace torchrand::TR_TARGET {

// Memory that the kernel will touch next. Asking for it while Philox keeps the core busy hides
// most of its cost.
struct Upcoming {
  const char* stream[1 + kMaxInputs];
  int streams = 0, bytes = 0;
};

constexpr int kBatch = kGroups * kGroup;  // blocks in flight

// AVX-512 xors three values in one instruction, and so would gain nothing.
constexpr bool kPairKeys = sizeof(Group) < 64;

// A counter's first two words, and the key's two.
struct GroupAddress {
  Group low, high, key0, key1;
};

// Computes one batch, whose group g is at where(g).
template <bool PairKeys, class Where>
TR_INLINE void compute_batch(uint32_t* to, uint32_t word, Tag tag, Where where) {
  Block<Group> x[kGroups];
  Group key0[kGroups], key1[kGroups];
  TR_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    const GroupAddress at = where(g);
    x[g] = {at.low, at.high, word, tag}, key0[g] = at.key0, key1[g] = at.key1;
  }
  philox<PairKeys>(x, key0, key1);
  TR_UNROLL
  for (int g = 0; g < kGroups; ++g)
    store_blocks(to + 4 * kGroup * g, x[g].a, x[g].b, x[g].c, x[g].d);
}

struct Counting {
  uint64_t block[kGroup];
};
constexpr Counting kCounting = [] {
  Counting counting{};
  for (int i = 0; i < kGroup; ++i) counting.block[i] = i;
  return counting;
}();

// Blocks of any streams. Callers keep the count, where a store to the list cannot alias it.
class BlockList {
 public:
  TR_INLINE void put(int at, uint64_t seed, uint64_t block) {
    seed_[at] = seed, block_[at] = block;
  }

  // `count` consecutive blocks, whose numbers wrap past `last`.
  TR_INLINE void put(int at, uint64_t seed, uint64_t first, int count, uint64_t last) {
    if (count == 1) return put(at, seed, first);
    Group blocks = load_group(kCounting.block) + first;
    for (int i = 0; i < count; i += kGroup, blocks = blocks + kGroup) {
      store(seed_ + at + i, Group(seed));
      store(block_ + at + i, blocks & last);
    }
  }

  void close(int size) {
    for (size_ = size; size_ % kBatch; ++size_) put(size_, 0, 0);
  }

  // Writes whole batches. With OneSeed, every block has the first one's.
  template <bool OneSeed>
  TR_OUTLINE void compute(uint32_t* to, uint32_t word, Tag tag) const {
    const uint64_t first = seed_[0];
    for (int i = 0, size = size_; i < size; i += kBatch) {
      compute_batch<(OneSeed && kPairKeys)>(to + 4 * i, word, tag, [&](int g) -> GroupAddress {
        const Group block = in_block_order(load_group(block_ + i + g * kGroup));
        if constexpr (OneSeed) return {block, high_word(block), first, first >> 32};
        const Group seed = in_block_order(load_group(seed_ + i + g * kGroup));
        return {block, high_word(block), seed, high_word(seed)};
      });
    }
  }

 private:
  alignas(64) uint64_t seed_[kTile + kBatch], block_[kTile + kBatch];
  int size_;
};

// Blocks `first` onward, in whole batches. Their counters must share a high word, which lets part
// of the first two rounds leave the loop.
TR_OUTLINE void compute_run(uint32_t* to, uint64_t seed, uint64_t first, int count, uint32_t word,
                            Tag tag, Upcoming& upcoming) {
  const Upcoming ahead = upcoming;
  const int share = (ahead.bytes * kBatch / count + 63) / 64 * 64;
  upcoming.streams = 0;
  Group low = in_block_order(load_group(kCounting.block)) + first;
  for (int i = 0, asked = 0; i < count; i += kBatch, low = low + kBatch, asked += share) {
    for (int s = 0; s < ahead.streams; ++s) {
      for (int b = asked; b < asked + share; b += 64) __builtin_prefetch(ahead.stream[s] + b);
    }
    compute_batch<kPairKeys>(to + 4 * i, word, tag, [&](int g) -> GroupAddress {
      return {low + g * kGroup, first >> 32, seed, seed >> 32};
    });
  }
}

}  // namespace torchrand::TR_TARGET
