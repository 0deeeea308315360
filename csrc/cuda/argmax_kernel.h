// The kernel of the samplers that take an argmax. A row's segments are interleaved, so that
// neighbouring threads read neighbouring classes. Each thread writes the argmax of its own, but
// scores only the classes that the sampler's sieve cannot rule out against the best that it knows
// of.
#pragma once

#include "core/argmax.h"
#include "cuda/general_kernel.h"
#include "cuda/transfer.h"

namespace torchrand::TR_TARGET {

constexpr int kClassesAtOnce = 8;

template <class S>
TR_KERNEL(1) void argmax_kernel(TR_BY_VALUE Work work, TR_BY_VALUE Samplings<S> samplings,
                                int64_t threads) {
  constexpr int N = kClassesAtOnce;
  const int64_t thread = block_index() * kThreads + thread_index();
  if (thread >= threads) return;
  const Axis& classes = work.axis[0];
  const int64_t row = thread / work.segments, segment = thread % work.segments;
  const int64_t groups = Groups{0, N, 0}.steps(work, 0);
  const auto start = Location::of<N>(work, 0, row * groups);
  const Place origin = start.place(work);
  const bool aligned = GroupColumns<S, N>::is_aligned(origin);

  // A warp that lies inside one row shares its best score, and so must stay together.
  const bool shares = work.segments % kWarp == 0;
  const auto anyone = [&](bool mine) { return shares ? any_in_warp(mine) : mine; };

  // The sieve takes floats, and one set of valid parameters. Otherwise every class is scored.
  typename S::Sieve sieve{};
  bool sifts = kLoadable<float> & dtypes(work.dtype[kInput]);
  TR_UNROLL
  for (int k = 0; k != S::kParams; ++k) sifts &= classes.stride[kParam + k] == 0;
  sifts &= samplings.with_sampler(work, start, [&](const S& sampler) { sieve = sampler.sieve(); });

  const int bytes = size_of(work.dtype[kInput]);
  const uintptr_t input = reinterpret_cast<uintptr_t>(work.data[kInput]) + start.at[kInput] * bytes;
  const int64_t stride = classes.stride[kInput] * bytes;
  const bool contiguous = stride == bytes && input % 16 == 0;

  Argmax best = empty_argmax();
  const int64_t end = (groups + (shares ? segment % kWarp : 0)) * N;  // the same turns for a warp
  TR_ROLLED
  for (int64_t index = segment * N; index < end; index += work.segments * N) {
    const Span<N> span{input + index * stride,
                       stride,
                       work.dtype[kInput],
                       contiguous && index + N <= classes.size,
                       index,
                       classes.size};
    float inputs[N];
    TR_UNROLL
    for (int i = 0; i < N; ++i) inputs[i] = NAN;  // which no sieve rules out
    if (sifts) span.load(inputs);

    bool hopeless = true;
    TR_UNROLL
    for (int i = 0; i < N; ++i) hopeless &= sieve.rules_out(inputs[i]);
    if (!anyone(!hopeless)) continue;

    GroupColumns<S, N> columns;
    columns.set(origin.seed, origin.after(index), 1, aligned);
    uint32_t words[N];
    hopeless = true;
    TR_UNROLL
    for (int i = 0; i < N; ++i) {
      words[i] = columns.column(i, origin).word(0);
      hopeless &= sieve.rules_out(inputs[i], words[i]);
    }
    if (!TR_RARELY(anyone(!hopeless))) continue;

    TR_ROLLED
    for (int i = 0; i < N; ++i) {
      const bool contends = span.has(i) && !sieve.rules_out(inputs[0], words[0]);
      if (contends) {
        Location location = start;
        location.move(classes, index + i);
        double score = kInfinity;  // which marks the row as bad, if its parameters are
        samplings.with_sampler(work, location, [&](const S& sampler) {
          score = draw_element(work, location, sampler, {{words[0]}, origin.after(index + i), 0});
        });
        update_argmax(best, score, index + i);
      }
      if (anyone(contends)) sieve.raise(shares ? max_in_warp(best.score) : best.score);
      TR_UNROLL
      for (int k = 1; k < N; ++k) inputs[k - 1] = inputs[k], words[k - 1] = words[k];
    }
  }
  argmax_at(work, start.at[kOut])[segment] = best;
}

}  // namespace torchrand::TR_TARGET
