// Moves a tile between a tensor, of any dtype and strides, and a dense buffer of the type that a
// kernel computes in. Keeping this apart from the kernels keeps the build small.
#pragma once

#include "core/storage.h"
#include "cpu/tiles.h"

namespace torchrand::TR_TARGET {

// The lanes from `at` of N buffers.
template <class T, int N>
struct Loaded {
  Lanes<T> lanes[N ? N : 1];

  TR_INLINE Loaded(const void* const* buffers, int at) {
    TR_UNROLL
    for (int i = 0; i < N; ++i) lanes[i] = load(static_cast<const T*>(buffers[i]) + at);
  }
};

constexpr int kFarAhead = 8192;  // bytes, which a core takes longer to reach than memory to deliver

// Asks for the pack of lanes that lies `ahead` bytes on. It need not be inside the tensor.
template <class Stored>
TR_INLINE void prefetch_pack(const Stored* from, int ahead = kFarAhead) {
  TR_UNROLL
  for (size_t byte = 0; byte < kLanes * sizeof(Stored); byte += 64)
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(from) + ahead + byte));
}

// Fills the last lanes with the last element, so that kernels see only values that occur.
template <class T>
TR_INLINE void pad(T* buffer, int count) {
  for (int i = count; i % kLanes; ++i) buffer[i] = buffer[count - 1];
}

// Whether lanes of T move to and from memory of Stored with no loop over the lanes.
template <class T, class Stored>
constexpr bool kConvertsLanes =
    std::is_same_v<T, Stored>
        ? sizeof(T) >= 4
        : kIsFloat<T> && (std::is_same_v<Stored, Float16> || std::is_same_v<Stored, BFloat16>);

template <class Stored>
TR_INLINE auto load_stored(const Stored* from) {
  if constexpr (Number<Stored>) return load(from);
  else if constexpr (std::is_same_v<Stored, Float16>) return load_float16(&from->bits);
  else return reinterpret<float>(load_halfwords(&from->bits) << 16);
}

template <class Stored>
TR_INLINE void store_stored(Stored* to, const auto& x) {
  if constexpr (Number<Stored>) store(to, x);
  else if constexpr (std::is_same_v<Stored, Float16>) store_float16(&to->bits, x);
  else store_halfwords(&to->bits, bfloat16_bits(reinterpret<uint32_t>(x), x == x));
}

template <class To, class From>
void convert_dense(To* __restrict to, const From* __restrict from, int count) {
  int i = 0;
  if constexpr (kConvertsLanes<To, From> ||
                kConvertsLanes<From, To>) {  // a copy too, or it is a `rep movs`
    for (; i + kLanes <= count; i += kLanes) store_stored(to + i, load_stored(from + i));
  }
  for (; i < count; ++i) to[i] = cast<To>(from[i]);
}

// A tile's elements as an operand's rows, which are merged where they adjoin.
struct Rows {
  int count, length;
  int64_t pitch, stride;

  Rows(int64_t length, int64_t stride) : count(1), length(int(length)), pitch(0), stride(stride) {}
  Rows(const Tile& tile, int operand)
      : count(int(tile.rows.size)),
        length(int(tile.columns.size)),
        pitch(tile.rows.stride[operand]),
        stride(tile.columns.stride[operand]) {
    if (length == 1) stride = pitch;
    if (pitch == stride * length) length *= count, count = 1;
  }
};

template <class T, class Stored>
void gather(T* __restrict to, const Stored* __restrict from, Rows rows) {
  for (int row = 0; row < rows.count; ++row, to += rows.length, from += rows.pitch) {
    if (rows.stride == 1) {
      convert_dense(to, from, rows.length);
    } else if (rows.stride == 0) {
      const T value = cast<T>(*from);
      for (int i = 0; i < rows.length; ++i) to[i] = value;
    } else {
      for (int i = 0; i < rows.length; ++i) to[i] = cast<T>(from[i * rows.stride]);
    }
  }
}

template <class Stored, class T>
void scatter(Stored* __restrict to, const T* __restrict from, Rows rows) {
  for (int row = 0; row < rows.count; ++row, to += rows.pitch, from += rows.length) {
    if (rows.stride == 1) {
      convert_dense(to, from, rows.length);
    } else {
      for (int i = 0; i < rows.length; ++i) to[i * rows.stride] = cast<Stored>(from[i]);
    }
  }
}

// Calls use(T{}) with the type that kernels compute in for `dtype`.
template <class Use>
TR_INLINE void with_value(DType dtype, Use use) {
  if (dtype == DType::kFloat32) use(float{});
  else if (dtype == DType::kFloat64) use(double{});
  else if (dtype == DType::kInt32) use(int32_t{});
  else use(int64_t{});
}

inline char* address_of(const Work& work, const Tile& tile, int operand) {
  return static_cast<char*>(work.data[operand]) + tile.at[operand] * size_of(work.dtype[operand]);
}

// The operand's own memory if it is whole packs of lanes of this type, and otherwise null.
inline char* lanes_of(const Work& work, const Tile& tile, int operand, DType type) {
  const bool fits = work.dtype[operand] == type && tile.size() % kLanes == 0;
  return fits && tile.is_dense(operand) ? address_of(work, tile, operand) : nullptr;
}

inline void read_tile(const Work& work, const Tile& tile, int operand, DType type, void* buffer) {
  with_value(type, [&]<class T>(T) {
    with_storage(work.dtype[operand], [&]<class Stored>(Stored) {
      const auto* from = static_cast<const Stored*>(work.data[operand]) + tile.at[operand];
      gather(static_cast<T*>(buffer), from, Rows(tile, operand));
    });
    pad(static_cast<T*>(buffer), tile.size());
  });
}

inline void write_tile(const Work& work, const Tile& tile, DType type, const void* buffer,
                       int operand = kOut) {
  with_value(type, [&]<class T>(T) {
    with_storage(work.dtype[operand], [&]<class Stored>(Stored) {
      auto* to = static_cast<Stored*>(work.data[operand]) + tile.at[operand];
      scatter(to, static_cast<const T*>(buffer), Rows(tile, operand));
    });
  });
}

}  // namespace torchrand::TR_TARGET
