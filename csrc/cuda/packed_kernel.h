// The kernel of the sampler whose coins are packed into words. A thread's group is one word.
#pragma once

#include "cuda/sweep.h"

namespace torchrand::TR_TARGET {

template <class S>
TR_KERNEL(3) void packed_kernel(TR_BY_VALUE Sweep sweep, TR_BY_VALUE S sampler,
                                int64_t least_slack) {
  constexpr int kEach = kBlockElements<S>;
  const int64_t thread = block_index() * kThreads + thread_index();
  if (thread >= sweep.threads) return;
  Cursor<kPackedBits> cursor(sweep, thread);
  const bool aligned = GroupColumns<S, kPackedBits>::is_aligned(cursor.place);
  TR_ROLLED
  for (int left = cursor.turns; left > 0; --left, cursor.next_turn()) {
    if (int64_t(cursor.span(kSlack).address) < least_slack) continue;
    GroupColumns<S, kPackedBits> columns;
    columns.set(cursor.place.seed, cursor.place, 1, aligned);
    uint32_t heads = 0;
    TR_UNROLL
    for (int first = 0; first < kPackedBits; first += kEach) {
      bool tied = false;  // one branch serves a whole block
      TR_UNROLL
      for (int i = first; i < first + kEach; ++i) {
        SpeculativeColumn<S> column{columns.column(i, cursor.place)};
        if (sampler.coin.flip(column)) heads |= 1u << i;
        tied |= column.is_spoilt;
      }
      TR_ROLLED
      for (int i = first; TR_RARELY(tied) && i < first + kEach; ++i) {
        auto column = columns.columns[first / kEach].column(i, cursor.place.after(i));
        heads |= uint32_t{sampler.coin.flip(column)} << i;
      }
    }
    *global<uint32_t>(cursor.span(kOut).address) = heads;
  }
}

}  // namespace torchrand::TR_TARGET
