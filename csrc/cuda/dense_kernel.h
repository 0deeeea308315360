// The fast kernel: constant parameters, and operands that are dense and aligned along the first
// axis. It moves 16 bytes at a time, and uses every word of every block.
#pragma once

#include "core/storage.h"
#include "cuda/group.h"

namespace torchrand::TR_TARGET {

// A group's elements in memory.
template <class Stored, int N>
struct Run {
  struct alignas(16) Chunk {
    uint32_t word[4];
  };
  static constexpr int kChunks = N * sizeof(Stored) / 16;
  Stored element[N];

  TR_INLINE void load(const void* base, int64_t at) {
    const auto* from = reinterpret_cast<const Chunk*>(static_cast<const Stored*>(base) + at);
    Chunk chunks[kChunks];
    TR_UNROLL
    for (int i = 0; i < kChunks; ++i) chunks[i] = from[i];
    memcpy(element, chunks, sizeof element);
  }

  TR_INLINE void store(void* base, int64_t at) const {
    auto* to = reinterpret_cast<Chunk*>(static_cast<Stored*>(base) + at);
    Chunk chunks[kChunks];
    memcpy(chunks, element, sizeof element);
    TR_UNROLL
    for (int i = 0; i < kChunks; ++i) to[i] = chunks[i];
  }
};

// Flat work has one axis. Otherwise the first axis is whole groups, and may repeat one position.
template <class S, class In, class Out, bool Flat>
struct Dense {
  static constexpr int kLength =
      kBlockElements<S> * sizeof(Out) < 16 ? 16 / sizeof(Out) : kBlockElements<S>;
  static constexpr int kTurns = 8;  // groups for each thread, which spread the cost of the key

  // Without `Aligned`, the group's first position may lie anywhere in its block.
  template <bool Aligned>
  TR_INLINE static void draw(const Work& work, const S& sampler, const int64_t* at, Place first) {
    Run<In, kLength> inputs[kMaxInputs];
    TR_UNROLL
    for (int k = 0; k != S::kInputs; ++k) inputs[k].load(work.data[kInput + k], at[kInput + k]);

    const int step = Flat || runs_along(work.axis[0]);
    Columns<S, kLength> columns;
    if (step == 0) {
      const auto shared = Column<S>::alone(first);
      TR_UNROLL
      for (int i = 0; i < kLength; ++i) columns.shift(shared);
    } else if (!Aligned && TR_RARELY(!columns.is_aligned(first))) {
      TR_ROLLED
      for (int i = 0; i < kLength; ++i)
        columns.shift(Column<S>::alone({first.seed, first.position + i}));
    } else {
      columns.share_blocks(first);
    }

    Run<Out, kLength> out;
    TR_UNROLL
    for (int i = 0; i < kLength; ++i) {
      typename S::Value values[kMaxInputs] = {};
      TR_UNROLL
      for (int k = 0; k != S::kInputs; ++k)
        values[k] = cast<typename S::Value>(inputs[k].element[i]);
      auto column = columns.column(i, {first.seed, first.position + i * step});
      out.element[i] = cast<Out>(sample(sampler, column, values));
    }
    out.store(work.data[kOut], at[kOut]);
  }
};

template <class S, class In, class Out, bool Flat>
TR_KERNEL void dense_kernel(TR_BY_VALUE Work work, TR_BY_VALUE S sampler, int64_t groups) {
  using D = Dense<S, In, Out, Flat>;
  const int64_t first = block_index() * (kThreads * D::kTurns) + thread_index();
  const int turns = int(min((groups - first + kThreads - 1) / kThreads, D::kTurns));
  if constexpr (Flat) {
    const Place origin = place_at(work, 0, 0);
    const auto run = [&](auto aligned) {
      int64_t index = first * D::kLength;
      TR_ROLLED
      for (int turn = 0; turn < turns; ++turn, index += kThreads * D::kLength) {
        const int64_t at[kParam] = {index, 0, index, index, index};
        D::template draw<decltype(aligned)::value>(work, sampler, at,
                                                   {origin.seed, origin.position + index});
      }
    };
    if (Columns<S, D::kLength>::is_aligned(origin)) run(std::true_type{});
    else run(std::false_type{});
  } else {
    TR_ROLLED
    for (int turn = 0; turn < turns; ++turn) {
      const auto location = Location::of<D::kLength>(work, 0, first + turn * kThreads);
      D::template draw<false>(work, sampler, location.at, location.place(work));
    }
  }
}

}  // namespace torchrand::TR_TARGET
