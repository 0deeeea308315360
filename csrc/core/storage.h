// How each dtype lies in memory, and its conversion to and from the types that kernels compute in.
// Narrowing rounds to nearest, ties to even, and a half-precision value goes through float.
#pragma once

#include <tuple>

#include "core/scalar.h"
#include "core/work.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace torchrand::TR_TARGET {

// A binary format narrower than float, by its bits.
template <class Bits, int Mantissa, int Bias, int Infinity, int NaN>
struct SmallFloat {
  static constexpr uint32_t kSign = 1u << (8 * sizeof(Bits) - 1);
  static constexpr int kShift = 23 - Mantissa;
  static constexpr uint32_t kRebias = uint32_t{127 - Bias} << 23;
  // A float whose last place is this format's subnormal spacing.
  static constexpr uint32_t kSubnormalRounder = kRebias + ((kShift + 1) << 23);
  static constexpr uint32_t kPastFinite = Infinity ? Infinity : NaN;
  Bits bits;

  TR_INLINE static SmallFloat from(float x) {
    const auto raw = reinterpret<uint32_t>(x), size = raw & 0x7FFFFFFF;
    uint32_t code;
    if (size > 0x7F800000) {
      code = NaN;
    } else if (size < kRebias + (1u << 23)) {
      const float rounded = reinterpret<float>(size) + reinterpret<float>(kSubnormalRounder);
      code = reinterpret<uint32_t>(rounded) - kSubnormalRounder;
    } else {
      const uint32_t half = (1u << (kShift - 1)) - 1 + ((size >> kShift) & 1);
      code = min((size - kRebias + half) >> kShift, kPastFinite);
    }
    return with_sign(raw, code);
  }

  // The same for an x that needs no rounding. Scaled to the same bias, it has the same bits.
  TR_INLINE static SmallFloat from_exact(float x) {
    const float scaled = abs(x) * reinterpret<float>(uint32_t{Bias} << 23);
    const uint32_t code = min(reinterpret<uint32_t>(scaled) >> kShift, kPastFinite);
    return with_sign(reinterpret<uint32_t>(x), Infinity && x != x ? NaN : code);
  }

  // Where NaN is the sign bit alone, zero has no sign.
  TR_INLINE static SmallFloat with_sign(uint32_t raw, uint32_t code) {
    return {Bits(raw >> 31 && (code || NaN != kSign) ? code | kSign : code)};
  }

  TR_INLINE float value() const {
    const uint32_t code = bits & (kSign - 1);
    uint32_t size = (code << kShift) + kRebias;
    if (bits == NaN || code >= kPastFinite) {
      size = Infinity && code == Infinity ? 0x7F800000 : 0x7FC00000;
    } else if (code >> Mantissa == 0) {
      const float sum = reinterpret<float>(kSubnormalRounder + code);
      size = reinterpret<uint32_t>(sum - reinterpret<float>(kSubnormalRounder));
    }
    return reinterpret<float>(bits & kSign ? size | 0x80000000 : size);
  }
};

struct Float16 {
  using Portable = SmallFloat<uint16_t, 10, 15, 0x7C00, 0x7E00>;
  uint16_t bits;

#ifdef __CUDA_ARCH__
  TR_INLINE static Float16 from(float x) { return {__half_as_ushort(__float2half_rn(x))}; }
  TR_INLINE float value() const { return __half2float(__ushort_as_half(bits)); }
#else
  TR_INLINE static Float16 from(float x) { return {Portable::from(x).bits}; }
  TR_INLINE float value() const { return Portable{bits}.value(); }
#endif
};

// From a float's bits, in any lanes. AVX-512's own conversion would flush subnormals.
template <class W, class M>
TR_INLINE W bfloat16_bits(W raw, M is_number) {
  return select(is_number, raw + 0x7FFFu + ((raw >> 16) & 1u), 0x7FC00000u) >> 16;
}

struct BFloat16 {
  uint16_t bits;

  TR_INLINE static BFloat16 from(float x) {
#ifdef __CUDA_ARCH__
    return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
    return {uint16_t(bfloat16_bits(reinterpret<uint32_t>(x), x == x))};
#endif
  }
  TR_INLINE float value() const { return reinterpret<float>(uint32_t{bits} << 16); }
};

// One byte, which is true unless it is 0.
struct Bool {
  uint8_t bits;

  TR_INLINE static Bool from(float x) { return {x != 0}; }
  TR_INLINE float value() const { return bits != 0; }
};

template <class To, class From>
TR_INLINE To cast(From x) {
  if constexpr (std::is_same_v<To, From>) return x;
  else if constexpr (!Number<From>) return cast<To>(x.value());
  else if constexpr (!Number<To>) return To::from(static_cast<float>(x));
  else return static_cast<To>(x);
}

// The type in which each dtype is stored, in the order of DType.
template <DType D>
using Storage = std::tuple_element_t<
    size_t(D),
    std::tuple<Bool, uint8_t, int8_t, uint16_t, int16_t, uint32_t, int32_t, uint64_t, int64_t,
               SmallFloat<uint8_t, 3, 7, 0, 0x7F>, SmallFloat<uint8_t, 3, 8, 0, 0x80>,
               SmallFloat<uint8_t, 2, 15, 0x7C, 0x7F>, SmallFloat<uint8_t, 2, 16, 0, 0x80>, Float16,
               BFloat16, float, double>>;

// A set of dtypes, as a bit for each.
using DTypes = uint32_t;

template <class... D>
TR_INLINE constexpr DTypes dtypes(D... each) {
  return ((DTypes{1} << int(each)) | ... | 0);
}

constexpr DTypes kFloating =
    dtypes(DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64);

// Calls use(T{}) with the type in which `dtype` is stored. It must be one of `Among`.
template <DTypes Among = 2 * dtypes(DType::kFloat64) - 1, int Last = int(DType::kFloat64),
          class Use>
TR_INLINE void with_storage(DType dtype, Use use) {
  constexpr DTypes kRest = Among & ~dtypes(Last);
  if constexpr (kRest == Among) with_storage<kRest, Last - 1>(dtype, use);
  else if constexpr (kRest == 0) use(Storage<DType(Last)>{});
  else if (dtype == DType(Last)) use(Storage<DType(Last)>{});
  else with_storage<kRest, Last - 1>(dtype, use);
}

TR_INLINE int size_of(DType dtype) {
  int size = 0;
  with_storage(dtype, [&](auto stored) { size = sizeof stored; });
  return size;
}

}  // namespace torchrand::TR_TARGET
