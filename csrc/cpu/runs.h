// Lays runs of the stream out as a tile's rows or columns. Run r starts at from[begin[r]].
#pragma once

#include <utility>

#include "core/scalar.h"

namespace torchrand::TR_TARGET {

// Each run is a row. Up to 32 bytes past the last are read and written.
template <class W>
TR_INLINE void copy_runs(W* to, const W* from, const uint16_t* begin, int count, int length) {
  for (int r = 0; r < count; ++r, to += length) {
    for (int i = 0; i < length; i += 32 / sizeof(W)) memcpy(to + i, from + begin[r] + i, 32);
  }
}

// Transposes a square of N runs, by interleaving their halves log2(N) times.
template <int N, class W>
TR_INLINE void transpose_square(W* to, int64_t pitch, const W* from, const auto* begin) {
  typedef W Run __attribute__((vector_size(N * sizeof(W))));
  const auto mix =
      []<size_t... I>(Run& into, const Run& a, const Run& b, int half, std::index_sequence<I...>)
          __attribute__((always_inline)) { into = Run{(I % 2 ? b : a)[I / 2 + half * N / 2]...}; };
  Run x[N], y[N];
  TR_UNROLL
  for (int r = 0; r < N; ++r) memcpy(x + r, from + begin[r], sizeof(Run));
  TR_UNROLL
  for (int left = N; left > 1; left /= 2) {
    TR_UNROLL
    for (int r = 0; r < N; ++r)
      mix(y[r], x[r / 2], x[r / 2 + N / 2], r % 2, std::make_index_sequence<N>{});
    TR_UNROLL
    for (int r = 0; r < N; ++r) x[r] = y[r];
  }
  TR_UNROLL
  for (int i = 0; i < N; ++i) memcpy(to + i * pitch, x + i, sizeof(Run));
}

// Each run is a column, of rows that are `pitch` apart.
template <class W>
TR_INLINE void transpose_runs(W* __restrict to, int pitch, const W* from, const uint16_t* begin,
                              int count, int length) {
  constexpr int kSide = 16 / sizeof(W);
  for (int r = 0; r + kSide <= count; r += kSide) {
    for (int i = 0; i + kSide <= length; i += kSide)
      transpose_square<kSide>(to + i * pitch + r, pitch, from + i, begin + r);
  }
  for (int r = length % kSide ? 0 : count / kSide * kSide; r < count; ++r) {
    const int done = r < count / kSide * kSide ? length / kSide * kSide : 0;
    for (int i = done; i < length; ++i) to[i * pitch + r] = from[begin[r] + i];
  }
}

}  // namespace torchrand::TR_TARGET
