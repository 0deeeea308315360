// Dropout whose coin serves a whole line of dense memory, as for a channel or a sample. Such a draw
// is only a copy, and any buffer or tile in its way costs more than the arithmetic does. So tiles
// are cut from the coins, and each line is then written in one sweep.
#pragma once

#include "cpu/speculative.h"

namespace torchrand::TR_TARGET {

template <class S>
constexpr bool kSharesCoins = kSpeculates<S> && S::kFlips && S::kInputs == 1;

inline bool has_shared_coins(const Work& work, const Signature& signature) {
  const Axis& line = work.axis[0];
  return !has_tensor_params(work) && line.size >= kLanes && repeats_along(line) &&
         line.stride[kOut] == 1 && line.stride[kInput] == 1 &&
         work.dtype[kOut] == signature.value && work.dtype[kInput] == signature.value;
}

// Makes each element of the work a line, and returns their length. Long ones are halved, so that
// threads can share them.
inline int64_t make_lines(Work& work, int64_t longest) {
  Axis& first = work.axis[0];
  int64_t length = first.size;
  while (length > longest && length % 2 == 0) length /= 2;
  first.size /= length, first.stride[kOut] = first.stride[kInput] = length;
  return length;
}

// A last pack may overlap the one before it. Both are read before either is written, since the
// input may be the output. A dropped line is read too: skipping it would upset the CPU's
// prefetching.
template <class S, class T>
TR_INLINE void draw_line(const S& sampler, Flipped coin, const T* input, T* out, int64_t length) {
  const auto drawn = [&] TR_LAMBDA(int64_t at) { return sampler.sample(coin, load(input + at)); };
  const int64_t last = length - kLanes, end = length % kLanes ? last - kLanes : length;
  int64_t at = 0;
  for (; at < end; at += kLanes) store(out + at, drawn(at));
  if (at == length) return;
  const auto before = drawn(at), overlapping = drawn(last);
  store(out + at, before), store(out + last, overlapping);
}

template <class S>
void draw_lines(const S& prepared, Planes& planes, const Work& work, const Tile& tile,
                int64_t length) {
  using T = typename S::Value;
  const S sampler = with_one_register_each(prepared);
  uint64_t heads = 0;
  for (int row = 0, at = 0; row < tile.rows.size; ++row) {
    for (int piece = 0; piece < tile.columns.size; ++piece, ++at, heads >>= 1) {
      if (Column column{planes, at}; at % kLanes == 0)
        heads = lane_bits(prepared.coin.flip(column));
      const T* const input =
          static_cast<const T*>(work.data[kInput]) + tile.offset(kInput, row, piece);
      T* const out = static_cast<T*>(work.data[kOut]) + tile.offset(kOut, row, piece);
      draw_line(sampler, Flipped{bool(heads & 1)}, input, out, length);
    }
  }
}

}  // namespace torchrand::TR_TARGET
