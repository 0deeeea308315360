// Philox blocks in bulk: consecutive ones of a stream, or a list of any.
#pragma once

#include "core/philox.h"
#include "cpu/tiles.h"

namespace torchrand::TR_TARGET {

constexpr int kBatch = kGroups * kGroup;  // blocks in flight

// Memory that the kernel will touch next. Asking for it while Philox keeps the core busy hides
// most of its cost.
struct Upcoming {
  struct Range {
    const char* start;
    int bytes;
  } ranges[1 + kMaxInputs + kMaxParams];
  int count = 0;
  bool is_copied = false;  // whether any of it goes through a buffer

  void clear() { count = 0, is_copied = false; }

  // What to call after each batch of this many blocks. It asks for the memory only once.
  TR_INLINE auto spread_over(int blocks) {
    Upcoming shares = *this;
    if (blocks <= kBatch) shares.count = 0;  // a burst of requests would only stall
    for (int i = 0; i < shares.count; ++i)
      shares.ranges[i].bytes = (ranges[i].bytes * kBatch / blocks + 63) / 64 * 64;
    count = 0;
    return [shares] TR_LAMBDA(int done) {
      for (int i = 0; i < shares.count; ++i) {
        const auto [start, share] = shares.ranges[i];
        const int end = done / kBatch * share;
        for (int b = end - share; b < end; b += 64) __builtin_prefetch(start + b);
      }
    };
  }
};

// AVX-512 xors three values in one instruction, and so would gain nothing.
constexpr bool kPairKeys = sizeof(Group) < 64;

// A counter's first two words, and the key's two.
struct GroupAddress {
  Group low, high, key0, key1;
};

// Computes one batch, whose group g is at where(g), and calls use(g, its blocks).
template <bool PairKeys>
TR_INLINE void compute_batch(uint32_t word, Tag tag, auto where, auto use) {
  Block<Group> x[kGroups];
  Group key0[kGroups], key1[kGroups];
  TR_UNROLL
  for (int g = 0; g < kGroups; ++g) {
    const GroupAddress at = where(g);
    x[g] = {at.low, at.high, word, tag}, key0[g] = at.key0, key1[g] = at.key1;
  }
  philox<PairKeys>(x, key0, key1);
  TR_UNROLL
  for (int g = 0; g < kGroups; ++g) use(g, x[g]);
}

// The use that lays a batch out in order. Its addresses must have been in_block_order.
TR_INLINE auto writing(uint32_t* to) {
  return [to] TR_LAMBDA(int g, const Block<Group>& x) {
    store_blocks(to + 4 * kGroup * g, x.a, x.b, x.c, x.d);
  };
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

  int size() const { return size_; }

  // As BlockRun's. With OneSeed, every block has the first one's.
  template <bool OneSeed>
  TR_INLINE void compute(uint32_t* to, uint32_t word, Tag tag, auto after) const {
    const uint64_t first = seed_[0];
    for (int i = 0, size = size_; i < size; i += kBatch) {
      const auto where = [&] TR_LAMBDA(int g) {
        const int at = i + g * kGroup;
        return address<OneSeed>(in_block_order(load_group(block_ + at)),
                                in_block_order(load_group(seed_ + at)), first);
      };
      compute_batch<(OneSeed && kPairKeys)>(word, tag, where, writing(to + 4 * i));
      after(i + kBatch);
    }
  }

  // For a list that holds positions in place of blocks. It writes the word or halfword at each.
  template <bool OneSeed, class W>
  TR_OUTLINE void pick(W* to, uint32_t word, Tag tag) const {
    constexpr int kBits = sizeof(W) == 2 ? 3 : 2;  // those of a position that choose in its block
    const uint64_t first = seed_[0];
    alignas(64) uint64_t picked[kTile + kBatch];
    const int size = size_;
    for (int i = 0; i < size; i += kBatch) {
      const auto position = [&] TR_LAMBDA(int g) { return load_group(block_ + i + g * kGroup); };
      const auto where = [&] TR_LAMBDA(int g) {
        return address<OneSeed>(position(g) >> kBits, load_group(seed_ + i + g * kGroup), first);
      };
      const auto use = [&] TR_LAMBDA(int g, const Block<Group>& x) {
        const auto by = [&] TR_LAMBDA(int bit, Group set, Group clear) {
          return select(reinterpret<int64_t>(position(g) << (63 - bit)) < 0, set, clear);
        };
        const Group own = by(kBits - 1, by(kBits - 2, x.d, x.c), by(kBits - 2, x.b, x.a));
        store(picked + i + g * kGroup, sizeof(W) == 2 ? by(0, own >> 16, own) : own);
      };
      compute_batch<(OneSeed && kPairKeys)>(word, tag, where, use);
    }
    for (int i = 0; i < size; ++i) to[i] = W(picked[i]);
  }

 private:
  template <bool OneSeed>
  TR_INLINE static GroupAddress address(Group block, Group seed, uint64_t first) {
    if constexpr (OneSeed) return {block, high_word(block), first, first >> 32};
    else return {block, high_word(block), seed, high_word(seed)};
  }

  alignas(64) uint64_t seed_[kTile + kBatch], block_[kTile + kBatch];
  int size_;
};

// Blocks `first` onward. Their counters must share a high word, which lets part of the first two
// rounds leave the loop.
struct BlockRun {
  uint64_t seed, first;
  int size;

  bool has_one_high_word() const { return first >> 32 == (first + size) >> 32; }

  // Writes whole batches, and calls after(blocks) with the count that each one has brought it to.
  TR_INLINE void compute(uint32_t* to, uint32_t word, Tag tag, auto after) const {
    const BlockRun run = *this;  // which no store can alias
    Group low = in_block_order(load_group(kCounting.block)) + run.first;
    for (int i = 0; i < run.size; i += kBatch, low = low + kBatch) {
      const auto where = [&] TR_LAMBDA(int g) -> GroupAddress {
        return {low + g * kGroup, run.first >> 32, run.seed, run.seed >> 32};
      };
      compute_batch<kPairKeys>(word, tag, where, writing(to + 4 * i));
      after(i + kBatch);
    }
  }
};

}  // namespace torchrand::TR_TARGET
