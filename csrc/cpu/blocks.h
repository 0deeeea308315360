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

TR_INLINE void store_batch(uint32_t* to, const Block<Batch>& x) {
  store_blocks(to, x.a, x.b, x.c, x.d);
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
      const Batch seed = load_batch(seed_ + i), block = load_batch(block_ + i);
      store_batch(to + 4 * i,
                  philox<Batch>({block, high_word(block), word, tag}, seed, high_word(seed)));
    }
  }

 private:
  alignas(64) uint64_t seed_[kTile + kBatch], block_[kTile + kBatch];
  int size_ = 0;
};

struct BatchOrder {
  uint64_t block[kBatch];
};
constexpr BatchOrder kBatchOrder = [] {
  BatchOrder order{};
  for (int i = 0; i < kBatch; ++i) order.block[lane_of_block(i)] = i;
  return order;
}();

// Blocks `first` onward, in whole batches. Their counters must share a high word, which lets part
// of the first two rounds leave the loop.
TR_OUTLINE void compute_run(uint32_t* to, uint64_t seed, uint64_t first, int count, uint32_t word,
                            Tag tag, Upcoming& upcoming) {
  const Upcoming ahead = upcoming;
  const int share = (ahead.bytes * kBatch / count + 63) / 64 * 64;
  upcoming.streams = 0;
  Batch low = load_batch(kBatchOrder.block) + first;
  for (int i = 0, asked = 0; i < count; i += kBatch, low = low + kBatch, asked += share) {
    for (int s = 0; s < ahead.streams; ++s) {
      for (int b = asked; b < asked + share; b += 64) __builtin_prefetch(ahead.stream[s] + b);
    }
    store_batch(to + 4 * i, philox<Batch>({low, first >> 32, word, tag}, seed, seed >> 32));
  }
}

}  // namespace torchrand::TR_TARGET
