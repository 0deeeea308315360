// Moves a group of elements between a tensor and registers, 128 bits at a time where it can.
#pragma once

#include "core/sampler.h"
#include "core/storage.h"

namespace torchrand::TR_TARGET {

constexpr DTypes kHalves = dtypes(DType::kFloat16, DType::kBFloat16);
constexpr DTypes kFloat8s = dtypes(DType::kFloat8E4M3, DType::kFloat8E4M3Unsigned0,
                                   DType::kFloat8E5M2, DType::kFloat8E5M2Unsigned0);

// The dtypes that a value of type T is read from. An unrolled kernel can afford code for only a
// few.
template <class T>
constexpr DTypes kLoadable =
    dtypes(kDTypeOf<T>) | (std::is_integral_v<T> ? 0 : dtypes(DType::kFloat32) | kHalves);

// A group lies in chunks of this many bytes, each moved by one instruction.
TR_INLINE int chunk_bytes(int length, int element_bytes) { return min(length * element_bytes, 16); }

template <class Stored, int N>
struct Chunks {
  static constexpr int kBytes = N * sizeof(Stored) < 16 ? N * sizeof(Stored) : 16;
  struct alignas(kBytes) Chunk {
    uint32_t words[kBytes / 4];
  };
  static constexpr int kCount = N * sizeof(Stored) / kBytes;

  TR_INLINE static void load(Stored (&elements)[N], uintptr_t address) {
    Chunk chunks[kCount];
    TR_UNROLL
    for (int i = 0; i < kCount; ++i) chunks[i] = global<Chunk>(address)[i];
    memcpy(elements, chunks, sizeof elements);
  }

  TR_INLINE static void store(const Stored (&elements)[N], uintptr_t address) {
    Chunk chunks[kCount];
    memcpy(chunks, elements, sizeof elements);
    TR_UNROLL
    for (int i = 0; i < kCount; ++i) store_words(address + i * kBytes, chunks[i].words);
  }
};

// Where a group of N elements is in one operand. Its ends may overhang the axis that it lies along.
template <int N>
struct Span {
  uintptr_t address;
  int64_t stride;  // in bytes
  DType dtype;
  bool chunked;         // whether it is whole, contiguous and aligned
  int64_t index, size;  // of its first element, and of the axis

  TR_INLINE bool has(int i) const { return uint64_t(index + i) < uint64_t(size); }

  // Calls use(i, element) for the elements that exist.
  template <class Stored, class Use>
  TR_INLINE void for_each(Use use) const {
    const int from = int(max(-index, 0)), to = int(min(size - index, N));
    uintptr_t at = address;
    TR_UNROLL
    for (int i = 0; i < N; ++i, at += stride) {
      if (from <= i && i < to) use(i, *global<Stored>(at));
    }
  }

  // What overhangs is read as 0.
  template <class T>
  TR_INLINE void load(T (&values)[N]) const {
    with_storage<kLoadable<T>>(dtype, [&]<class Stored>(Stored) {
      Stored elements[N] = {};
      if (TR_RARELY(!chunked)) for_each<Stored>([&](int i, Stored x) { elements[i] = x; });
      else Chunks<Stored, N>::load(elements, address);
      TR_UNROLL
      for (int i = 0; i < N; ++i) values[i] = cast<T>(elements[i]);
    });
  }

  template <DTypes Among, class T>
  TR_INLINE void store(const T (&values)[N]) const {
    with_storage<Among>(dtype, [&]<class Stored>(Stored) {
      Stored elements[N];
      TR_UNROLL
      for (int i = 0; i < N; ++i) {
        // Only stochastic rounding is stored as float8, and its values are float8's own.
        if constexpr ((Among & kFloat8s) != 0) elements[i] = Stored::from_exact(values[i]);
        else elements[i] = cast<Stored>(values[i]);
      }
      if (TR_RARELY(!chunked)) for_each<Stored>([&](int i, Stored& x) { x = elements[i]; });
      else Chunks<Stored, N>::store(elements, address);
    });
  }
};

}  // namespace torchrand::TR_TARGET
