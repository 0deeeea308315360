// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3",
// 2011), and how the stream is laid over its counters. docs/stream.md is the specification.
#pragma once

#include "core/scalar.h"

namespace torchrand::TR_TARGET {

// The counter's last word, which keeps the uses of a key apart.
enum Tag : uint32_t { kTagWords = 0, kTagHalfwords = 1, kTagSplit = 2, kTagFoldIn = 3 };

// Each attempt of a sampler owns kAttemptWords words of its position's column. The first
// kCommonWords are for what most elements need, and the rest for what few do.
constexpr int kAttemptWords = 64;
constexpr int kCommonWords = 16;

// No sampler accepts less than half of its attempts, so chance never reaches this.
constexpr int kMaxAttempts = 256;

// Four 32-bit words. W may be wider, or lanes of something wider: only the low 32 bits count.
template <class W>
struct Block {
  W a, b, c, d;
};

constexpr uint32_t kPhiloxRounds = 10, kMultiplier0 = 0xD2511F53, kMultiplier1 = 0xCD9E8D57;
constexpr uint32_t kKeyStep0 = 0x9E3779B9, kKeyStep1 = 0xBB67AE85;

// A product's high half meets this round's key, and its low half the next one's. This has both.
template <class W>
TR_INLINE W two_keys(W key, uint32_t step, uint32_t round) {
  return (key + round * step) << 32 | ((key + (round + 1) * step) & 0xFFFFFFFFu);
}

// Several blocks go through each round together, which hides the multiplies' latency. With
// PairKeys, W has 64 bits, and one xor serves two rounds. That pays where the keys leave a loop.
template <bool PairKeys = false, class W, int N>
TR_INLINE void philox(Block<W> (&blocks)[N], const W (&key0)[N], const W (&key1)[N]) {
  TR_UNROLL
  for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
    TR_UNROLL
    for (int i = 0; i < N; ++i) {
      Block<W>& x = blocks[i];
      auto p = multiply_words(x.a, kMultiplier0), q = multiply_words(x.c, kMultiplier1);
      if (!PairKeys || round < 2) {
        x.b = x.b ^ (key0[i] + round * kKeyStep0), x.d = x.d ^ (key1[i] + round * kKeyStep1);
      } else if constexpr (PairKeys) {
        if (round % 2 == 0) {
          q = q ^ two_keys(key0[i], kKeyStep0, round), p = p ^ two_keys(key1[i], kKeyStep1, round);
        }
      }
      x = {W(high_word(q)) ^ x.b, W(q), W(high_word(p)) ^ x.d, W(p)};
    }
  }
}

template <class W>
TR_INLINE Block<W> philox(Block<W> counter, W key0, W key1) {
  Block<W> blocks[] = {counter};
  const W keys0[] = {key0}, keys1[] = {key1};
  philox(blocks, keys0, keys1);
  return blocks[0];
}

}  // namespace torchrand::TR_TARGET
