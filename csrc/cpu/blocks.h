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

// A counter's first two words, and the key's two.
struct GroupAddress {
  Group low, high, key0, key1;
};

// Computes one batch, whose group g is at where(g).
template <class Where>
TR_INLINE void compute_batch(uint32_t* to, uint32_t word, Tag tag, Where where) {
  Block<Group> x[kGroups];
  Group key0[kGroups], key1[kGroups];
  TR_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    const GroupAddress at = where(g);
    x[g] = {at.low, at.high, word, tag}, key0[g] = at.key0, key1[g] = at.key1;
  }
  philox(x, key0, key1);
  TR_UNROLL
  for (int g = 0; g < kGroups; ++g)
    store_blocks(to + 4 * kGroup * g, x[g].a, x[g].b, x[g].c, x[g].d);
}

class BlockList {
 public:
  int size() const { return size_; }
  void clear() { size_ = 0; }

  TR_INLINE void add(uint64_t seed, uint64_t block) {
    const int lane = lane_of_block(size_++);
    seed_[lane] = seed, block_[lane] = block;
  }

  // Writes whole batches.
  void compute(uint32_t* to, uint32_t word, Tag tag) {
    while (size_ % kBatch) add(0, 0);
    for (int i = 0; i < size_; i += kBatch) {
      compute_batch(to + 4 * i, word, tag, [&](int g) -> GroupAddress {
        const Group seed = load_group(seed_ + i + g * kGroup),
                    block = load_group(block_ + i + g * kGroup);
        return {block, high_word(block), seed, high_word(seed)};
      });
    }
  }

 private:
  alignas(64) uint64_t seed_[kTile + kBatch], block_[kTile + kBatch];
  int size_ = 0;
};

struct GroupOrder {
  uint64_t block[kGroup];
};
constexpr GroupOrder kGroupOrder = [] {
  GroupOrder order{};
  for (int i = 0; i < kGroup; ++i) order.block[lane_of_block(i)] = i;
  return order;
}();

// Blocks `first` onward, in whole batches. Their counters must share a high word, which lets part
// of the first two rounds leave the loop.
TR_OUTLINE void compute_run(uint32_t* to, uint64_t seed, uint64_t first, int count, uint32_t word,
                            Tag tag, Upcoming& upcoming) {
  const Upcoming ahead = upcoming;
  const int share = (ahead.bytes * kBatch / count + 63) / 64 * 64;
  upcoming.streams = 0;
  Group low = load_group(kGroupOrder.block) + first;
  for (int i = 0, asked = 0; i < count; i += kBatch, low = low + kBatch, asked += share) {
    for (int s = 0; s < ahead.streams; ++s) {
      for (int b = asked; b < asked + share; b += 64) __builtin_prefetch(ahead.stream[s] + b);
    }
    compute_batch(to + 4 * i, word, tag, [&](int g) -> GroupAddress {
      return {low + g * kGroup, first >> 32, seed, seed >> 32};
    });
  }
}

}  // namespace torchrand::TR_TARGET
