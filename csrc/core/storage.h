// How each dtype lies in memory, and its conversion to and from the types that kernels compute in.
// Narrowing rounds to nearest, ties to even, and a half-precision value goes through float.
#pragma once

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
    // Where NaN is the sign bit alone, zero has no sign.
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

// Calls use(T{}) with the type in which `dtype` is stored.
template <class Use>
TR_INLINE void with_storage(DType dtype, Use use) {
  switch (dtype) {
    case DType::kBool: return use(Bool{});
    case DType::kUInt8: return use(uint8_t{});
    case DType::kInt8: return use(int8_t{});
    case DType::kUInt16: return use(uint16_t{});
    case DType::kInt16: return use(int16_t{});
    case DType::kUInt32: return use(uint32_t{});
    case DType::kInt32: return use(int32_t{});
    case DType::kUInt64: return use(uint64_t{});
    case DType::kInt64: return use(int64_t{});
    case DType::kFloat8E4M3: return use(SmallFloat<uint8_t, 3, 7, 0, 0x7F>{});
    case DType::kFloat8E4M3Unsigned0: return use(SmallFloat<uint8_t, 3, 8, 0, 0x80>{});
    case DType::kFloat8E5M2: return use(SmallFloat<uint8_t, 2, 15, 0x7C, 0x7F>{});
    case DType::kFloat8E5M2Unsigned0: return use(SmallFloat<uint8_t, 2, 16, 0, 0x80>{});
    case DType::kFloat16: return use(Float16{});
    case DType::kBFloat16: return use(BFloat16{});
    case DType::kFloat32: return use(float{});
    case DType::kFloat64: return use(double{});
  }
}

TR_INLINE int size_of(DType dtype) {
  int size = 0;
  with_storage(dtype, [&](auto stored) { size = sizeof stored; });
  return size;
}

}  // namespace torchrand::TR_TARGET
