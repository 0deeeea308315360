// Dropout straight from its input's memory to its output's, in their own dtype. It is little more
// than a copy, so any buffer in its way costs more than the arithmetic does.
#pragma once

#include "cpu/speculative.h"

namespace torchrand::TR_TARGET {

template <class S>
constexpr bool kIsDropout = kSpeculates<S> && S::kFlips && S::kInputs == 1;

template <class T>
constexpr DTypes kDirect =
    kIsFloat<T> ? kFloating & ~dtypes(DType::kFloat64) : dtypes(DType::kFloat64);

// Whether the input and the output have one dtype, and are both contiguous along the first axis.
inline bool is_direct(const Work& work, const Signature& signature) {
  const DTypes allowed = signature.value == DType::kFloat32 ? kDirect<float> : kDirect<double>;
  return !has_tensor_params(work) && work.axis[0].stride[kOut] == 1 &&
         work.axis[0].stride[kInput] == 1 && work.dtype[kOut] == work.dtype[kInput] &&
         allowed & dtypes(work.dtype[kOut]);
}

template <class S, class Stored>
TR_OUTLINE void draw_carefully(const S& sampler, Column column, const Stored* input, Stored* out) {
  store_stored(out, sampler.sample(column, load_stored(input)));
}

// The rows of memory that each of a tile's rows stands for, which all have its coins.
struct Repeats {
  int count = 1;
  int64_t input_pitch = 0, out_pitch = 0;
};

// Where rows share their coins, as a channels_last image's pixels do, makes each row of the work
// stand for several, of up to `most` elements in all. A tile then sweeps more memory at once.
inline Repeats join_shared_rows(Work& work, int64_t most) {
  const int64_t length = work.axis[0].size;
  Axis& rows = work.axis[1];
  if (length % kLanes || length > kTile || !repeats_along(rows)) return {};
  Repeats repeats{int(min(most / length, rows.size)), rows.stride[kInput], rows.stride[kOut]};
  while (rows.size % repeats.count) --repeats.count;
  rows.size /= repeats.count;
  rows.stride[kInput] *= repeats.count, rows.stride[kOut] *= repeats.count;
  return repeats;
}

// A tile whose rows are whole packs of lanes.
template <class S>
void draw_rows(const S& prepared, Planes& planes, const Work& work, const Tile& tile,
               Repeats repeats) {
  with_storage<kDirect<typename S::Value>>(work.dtype[kOut], [&]<class Stored>(Stored) {
    const uint16_t* const halfwords = planes.halfwords();
    const S sampler = with_one_register_each(prepared);
    const Rows from(tile, kInput), to(tile, kOut);
    const int length = repeats.count > 1 ? int(tile.columns.size) : min(from.length, to.length);
    // The next tile continues short rows, whose memory the CPU cannot foresee.
    const bool has_short_rows = length < tile.size() && repeats.count == 1;
    const int ahead = has_short_rows ? int(length * sizeof(Stored)) : kFarAhead;
    const auto draw_row = [&] TR_LAMBDA(int first, const Stored* input, Stored* out) {
      for (int at = 0; at < length; at += kLanes) {
        prefetch_pack(input + at, ahead), prefetch_pack(out + at, ahead);
        SpeculativeColumn<S> column{halfwords + first + at, nullptr};
        const auto value = sampler.sample(column, load_stored(input + at));
        if (TR_RARELY(column.is_spoilt))
          draw_carefully(prepared, {planes, first + at}, input + at, out + at);
        else store_stored(out + at, value);
      }
    };
    const auto* input = reinterpret_cast<const Stored*>(address_of(work, tile, kInput));
    auto* out = reinterpret_cast<Stored*>(address_of(work, tile, kOut));
    for (int first = 0; first < tile.size();
         first += length, input += from.pitch, out += to.pitch) {
      for (int i = 0; i < repeats.count; ++i)
        draw_row(first, input + i * repeats.input_pitch, out + i * repeats.out_pitch);
    }
  });
}

// Where one coin serves a whole line, as for a channel or a sample, tiles are cut from the coins,
// and each line is written in one sweep.
inline bool has_shared_coins(const Work& work) {
  return work.axis[0].size >= kLanes && repeats_along(work.axis[0]);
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
template <class S, class Stored>
TR_INLINE void draw_line(const S& sampler, Flipped coin, const Stored* input, Stored* out,
                         int64_t length) {
  const auto drawn = [&] TR_LAMBDA(int64_t at) {
    return sampler.sample(coin, load_stored(input + at));
  };
  const int64_t last = length - kLanes, end = length % kLanes ? last - kLanes : length;
  int64_t at = 0;
  for (; at < end; at += kLanes) {
    prefetch_pack(input + at), prefetch_pack(out + at);
    store_stored(out + at, drawn(at));
  }
  if (at == length) return;
  const auto before = drawn(at), overlapping = drawn(last);
  store_stored(out + at, before), store_stored(out + last, overlapping);
}

template <class S>
void draw_lines(const S& prepared, Planes& planes, const Work& work, const Tile& tile,
                int64_t length) {
  with_storage<kDirect<typename S::Value>>(work.dtype[kOut], [&]<class Stored>(Stored) {
    const S sampler = with_one_register_each(prepared);
    uint64_t heads = 0;
    for (int row = 0, at = 0; row < tile.rows.size; ++row) {
      for (int piece = 0; piece < tile.columns.size; ++piece, ++at, heads >>= 1) {
        if (Column column{planes, at}; at % kLanes == 0)
          heads = lane_bits(prepared.coin.flip(column));
        const auto* const input =
            static_cast<const Stored*>(work.data[kInput]) + tile.offset(kInput, row, piece);
        auto* const out = static_cast<Stored*>(work.data[kOut]) + tile.offset(kOut, row, piece);
        if (heads & 1) draw_line(sampler, Flipped{true}, input, out, length);
        else draw_line(sampler, Flipped{false}, input, out, length);
      }
    }
  });
}

}  // namespace torchrand::TR_TARGET
