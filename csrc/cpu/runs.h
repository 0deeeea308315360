// Lays runs of the stream out as a tile's rows or columns. Run r starts at from[begin[r]].
#pragma once

#include "core/scalar.h"

namespace torchrand::TR_TARGET {

// Each run is a row. Up to 32 bytes past the last are read and written.
template <class W>
TR_INLINE void copy_runs(W* to, const W* from, const uint16_t* begin, int count, int length) {
  for (int r = 0; r < count; ++r, to += length) {
    for (int i = 0; i < length; i += 32 / sizeof(W)) memcpy(to + i, from + begin[r] + i, 32);
  }
}

template <class W>
TR_INLINE void transpose_four(W* to, int pitch, const W* from, const uint16_t* begin) {
  typedef W Four __attribute__((vector_size(4 * sizeof(W))));
  const auto mix = [] TR_LAMBDA(Four& a, Four& b) {
    const Four low{a[0], b[0], a[1], b[1]}, high{a[2], b[2], a[3], b[3]};
    a = low, b = high;
  };
  Four x[4];
  for (int r = 0; r < 4; ++r) memcpy(x + r, from + begin[r], sizeof(Four));
  mix(x[0], x[2]), mix(x[1], x[3]), mix(x[0], x[1]), mix(x[2], x[3]);
  for (int i = 0; i < 4; ++i) memcpy(to + i * pitch, x + i, sizeof(Four));
}

// Each run is a column, of rows that are `pitch` apart.
template <class W>
TR_INLINE void transpose_runs(W* __restrict to, int pitch, const W* from, const uint16_t* begin,
                              int count, int length) {
  for (int r = 0; r + 4 <= count; r += 4) {
    for (int i = 0; i + 4 <= length; i += 4) {
      transpose_four(to + i * pitch + r, pitch, from + i, begin + r);
    }
  }
  for (int r = 0; r < count; ++r) {
    const int done = r < count / 4 * 4 ? length / 4 * 4 : 0;
    for (int i = done; i < length; ++i) to[i * pitch + r] = from[begin[r] + i];
  }
}

}  // namespace torchrand::TR_TARGET
