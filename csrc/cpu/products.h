// Matrix products for attention, on operands that are already in the cache. A BLAS would pack them
// again at every call, and cannot be reached through torch's stable ABI.
#pragma once

#include "core/scalar.h"

namespace torchrand::TR_TARGET {

// The portable lanes are single numbers, but any compiler has vectors of 16 bytes.
constexpr int kProductBytes = kLanes == 1 ? 16 : kLanes;
// A tile of 6 rows, each of so many vectors, fills three quarters of the registers.
constexpr int kTileRows = 6, kTileVectors = kLanes == 64 || kLanes == 16 ? 4 : 2;

template <class T>
struct Products {
  typedef T Vector __attribute__((vector_size(kProductBytes), aligned(sizeof(T)), may_alias));
  static constexpr int kVector = kProductBytes / sizeof(T), kPanel = kTileVectors * kVector;

  struct Out {
    T* data;
    int64_t row;
    bool adds = false;
    T factor = 1;  // for a product of pairs
  };
  struct Left {
    const T* data;
    int64_t row, column;
  };
  // Its columns come in panels of kPanel, within which a row is contiguous.
  struct Right {
    const T* data;
    int64_t row, panel = kPanel;
  };

  // Writes or adds a (m, k) times b (k, n), where n is a multiple of kVector. With Pairs, each of
  // their elements is two bfloat16 numbers, from pair_up, and the sums are still floats.
  template <bool Pairs = false>
  static void multiply(Out c, Left a, Right b, int64_t m, int64_t n, int64_t k) {
    constexpr int64_t kDepth = 128, kHeight = 8 * kTileRows;  // which keep a panel in the L1 cache
    for (int64_t deep = 0; deep < k; deep += kDepth, c.adds = true) {
      for (int64_t top = 0; top < m; top += kHeight) {
        const Left band{a.data + top * a.row + deep * a.column, a.row, a.column};
        const int rows = int(min(m - top, kHeight)), depth = int(min(k - deep, kDepth));
        const T* panel = b.data + deep * b.row;
        for (int64_t j = 0; j < n; j += kPanel, panel += b.panel) {
          const int vectors = int(min(n - j, kPanel)) / kVector;
          const Out corner{c.data + top * c.row + j, c.row, c.adds, c.factor};
          strip<Pairs && kHasPairs>(corner, band, panel, b.row, rows, vectors, depth);
        }
      }
    }
  }

  // Whether this CPU has an instruction for products of pairs, which does twice the work of an fma.
  static bool multiplies_pairs() {
#ifdef TR_BFLOAT16_PAIRS
    return kHasPairs && native::multiplies_pairs();
#else
    return false;
#endif
  }

  // Packs an even count of floats, which must be bfloat16 numbers, two to an element.
  static T* pair_up(T* __restrict to, const T* __restrict from, int64_t count) {
    if constexpr (kHasPairs) {
      for (int64_t i = 0; i < count / 2; ++i) {
        const auto bits = [&](int half) { return reinterpret<uint32_t>(from[2 * i + half]); };
        to[i] = reinterpret<float>(bits(0) >> 16 | (bits(1) & 0xFFFF0000));
      }
    }
    return to;
  }

  TR_INLINE static void clear_vector(T* to) { *reinterpret_cast<Vector*>(to) = Vector{}; }

  TR_INLINE static void scale(T* to, const T* from, int64_t count, T factor) {
    int64_t i = 0;
    for (; i + kVector <= count; i += kVector)
      *reinterpret_cast<Vector*>(to + i) = *reinterpret_cast<const Vector*>(from + i) * factor;
    for (; i < count; ++i) to[i] = from[i] * factor;
  }

 private:
#ifdef TR_BFLOAT16_PAIRS
  static constexpr bool kHasPairs = kIsFloat<T>;
#else
  static constexpr bool kHasPairs = false;
#endif

  template <bool Pairs, int Vectors = kTileVectors>
  static void strip(Out c, Left a, const T* b, int64_t b_row, int rows, int vectors, int depth) {
    if constexpr (Vectors > 1) {
      if (vectors < Vectors) return strip<Pairs, Vectors - 1>(c, a, b, b_row, rows, vectors, depth);
    }
    const auto take = [&]<int Rows>() {
      for (; rows >= Rows; rows -= Rows, c.data += Rows * c.row, a.data += Rows * a.row)
        tile<Pairs, Rows, Vectors>(c, a, b, b_row, depth);
    };
    take.template operator()<kTileRows>(), take.template operator()<4>();
    take.template operator()<2>(), take.template operator()<1>();
  }

  template <bool Pairs, int Rows, int Vectors>
  TR_INLINE static void tile(Out c, Left a, const T* b, int64_t b_row, int depth) {
    Vector sums[Rows][Vectors];
    TR_UNROLL
    for (int i = 0; i < Rows; ++i) {
      TR_UNROLL
      for (int j = 0; j < Vectors; ++j) sums[i][j] = Vector{};
    }
    do {
      TR_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const Vector x = a.data[i * a.row] - Vector{};
        TR_UNROLL
        for (int j = 0; j < Vectors; ++j)
          sums[i][j] = multiply_add<Pairs>(x, reinterpret_cast<const Vector*>(b)[j], sums[i][j]);
      }
      a.data += a.column, b += b_row;
    } while (--depth);
    TR_UNROLL
    for (int i = 0; i < Rows; ++i) {
      Vector* const row = reinterpret_cast<Vector*>(c.data + i * c.row);
      TR_UNROLL
      for (int j = 0; j < Vectors; ++j) {
        const Vector sum = Pairs ? sums[i][j] * c.factor : sums[i][j];
        row[j] = c.adds ? row[j] + sum : sum;
      }
    }
  }

  // Without the instruction, an exact multiply-add would be a call into the C library.
  template <bool Pairs, int N = kVector>
  TR_INLINE static Vector multiply_add(Vector a, Vector b, Vector c) {
#ifdef TR_BFLOAT16_PAIRS
    if constexpr (Pairs) return native::add_products_of_pairs(a, b, c);
#endif
#ifdef TR_VECTOR_LANES
    using One = Parts<T, N>;
    return fma<T, N>(One{a}, One{b}, One{c}).all;
#else
    return a * b + c;
#endif
  }
};

}  // namespace torchrand::TR_TARGET
