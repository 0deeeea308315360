// The kernel of the samplers that filter. A team takes a whole row, and reads it again from the
// cache for each tally.
#pragma once

#include "cuda/general_kernel.h"
#include "cuda/transfer.h"
#include "distributions/filter.h"

namespace torchrand::TR_TARGET {

// Up to this many classes, a row is a warp's. A whole block would leave most of its threads idle.
constexpr int kShortRow = 1024;

template <class T, int Team>
class TeamRow {
 public:
  using Order = Signed<T>;
  static constexpr int kBins = Team == kWarp ? bins_for(kShortRow) : kMostBins;
  static constexpr int kParts = kBins / kWarp, kLeaders = Team;

  struct Shared {
    uint64_t sums[kBins], parts[kParts];  // each of the latter is kWarp of the former
    Order highest, lowest_complement, leading_complement;
  };

  const int64_t classes;
  Order lowest, leading, highest;

  TR_INLINE TeamRow(const Work& work, const Location& start, Shared& shared)
      : classes(work.axis[0].size),
        input_(span_of(work, start, kInput)),
        out_(span_of(work, start, kOut)),
        shared_(shared) {
    const Order masked = order_of<T>(T(-kInfinity)), last = order_of<T>(T(kInfinity));
    together<Team>([&](int thread) {
      if (thread == 0)
        shared.highest = masked, shared.lowest_complement = shared.leading_complement = ~last;
    });
    together<Team>([&](int thread) {
      Order low = last, high = masked;
      for_each_logit(thread, [&](T logit) {
        const Order order = order_of<T>(logit);
        low = order == masked ? low : min(low, order), high = max(high, order);
      });
      raise_shared(shared.highest, high), raise_shared(shared.lowest_complement, Order(~low));
      raise_shared(shared.leading_complement, Order(~high));
    });
    lowest = ~shared.lowest_complement, leading = ~shared.leading_complement,
    highest = shared.highest;
  }

  template <class Amount>
  TR_INLINE void tally(const Bins<T> bins, Amount amount) {
    together<Team>([&](int thread) {
      for (int bin = thread; bin < kBins; bin += Team) shared_.sums[bin] = 0;
    });
    together<Team>([&](int thread) {
      for_each_logit(thread, [&](T logit) {
        const Order order = order_of<T>(logit);
        if (bins.holds(order)) add_shared(shared_.sums[bins.bin_of(order)], amount(logit));
      });
    });
    together<Team>([&](int thread) {
      if (thread >= kParts) return;
      uint64_t sum = 0;  // each thread starts at another bank
      for (int i = 0; i < kWarp; ++i) sum += shared_.sums[thread * kWarp + (thread + i) % kWarp];
      shared_.parts[thread] = sum;
    });
  }

  TR_INLINE uint64_t total() const {
    uint64_t sum = 0;
    TR_ROLLED
    for (const uint64_t part : shared_.parts) sum += part;
    return sum;
  }

  TR_INLINE int reach(uint64_t& goal) const {
    int part = 0;
    while (shared_.parts[part] < goal) goal -= shared_.parts[part++];
    int bin = part * kWarp;
    while (shared_.sums[bin] < goal) goal -= shared_.sums[bin++];
    return bin;
  }

  // A NaN for `least` fills the row.
  TR_INLINE void write(T least) const {
    together<Team>([&](int thread) {
      for_each_group(thread, [&](int64_t index, T(&logits)[N]) {
        TR_UNROLL
        for (T& logit : logits)
          logit = least != least ? least : logit < least ? T(-kInfinity) : logit;
        at(out_, index).template store<kLoadable<T>>(logits);
      });
    });
  }

 private:
  static constexpr int N = 32 / sizeof(T);

  TR_INLINE static Span<N> span_of(const Work& work, const Location& start, int operand) {
    const int bytes = size_of(work.dtype[operand]);
    const uintptr_t address = uintptr_t(work.data[operand]) + start.at[operand] * bytes;
    const int64_t stride = work.axis[0].stride[operand] * bytes;
    return {address, stride,           work.dtype[operand], stride == bytes && address % 16 == 0,
            0,       work.axis[0].size};
  }

  TR_INLINE static Span<N> at(Span<N> span, int64_t index) {
    span.address += index * span.stride, span.index = index, span.chunked &= index + N <= span.size;
    return span;
  }

  template <class Visit>
  TR_INLINE void for_each_group(int thread, Visit visit) const {
    TR_ROLLED
    for (int64_t index = thread * N; index < classes; index += Team * N) {
      T logits[N];
      at(input_, index).load(logits);
      visit(index, logits);
    }
  }

  template <class Visit>
  TR_INLINE void for_each_logit(int thread, Visit visit) const {
    for_each_group(thread, [&](int64_t index, const T(&logits)[N]) {
      const int count = int(min(classes - index, N));
      TR_UNROLL
      for (int i = 0; i < N; ++i) {
        if (i < count) visit(logits[i]);
      }
    });
  }

  const Span<N> input_, out_;
  Shared& shared_;
};

template <int Team>
constexpr int kFilterThreads = Team == kWarp ? kThreads : Team;

template <class S, int Team>
__global__ __launch_bounds__(kFilterThreads<Team>,
                             1) void filter_kernel(TR_BY_VALUE Work work,
                                                   TR_BY_VALUE Samplings<S> samplings,
                                                   int64_t rows) {
  using T = typename S::Value;
  constexpr int kTeams = kFilterThreads<Team> / Team;
  __shared__ typename TeamRow<T, Team>::Shared shared[kTeams];
  const int team = kTeams == 1 ? 0 : thread_index() / Team;
  const int64_t index = block_index() * kTeams + team;
  if (index >= rows) return;
  const auto start = Location::of<1>(work, 0, index * work.axis[0].size);
  TeamRow<T, Team> row(work, start, shared[team]);
  T least = T(NAN);  // which marks the row as bad, if its parameters are
  samplings.with_sampler(work, start, [&](const S& sampler) { least = sampler.least_kept(row); });
  row.write(least);
}

}  // namespace torchrand::TR_TARGET
