// Lanes for NEON, which every 64-bit Arm CPU has.
#pragma once
#define TR_TARGET neon

#include <arm_neon.h>

#include "core/scalar.h"

namespace torchrand::neon {

constexpr int kRegisterBytes = 16, kLanes = 16, kGroups = 4;

namespace native {

typedef float Floats __attribute__((vector_size(16)));
typedef double Doubles __attribute__((vector_size(16)));
typedef int32_t Int32s __attribute__((vector_size(16)));
typedef uint32_t UInt32s __attribute__((vector_size(16)));
typedef int64_t Int64s __attribute__((vector_size(16)));
typedef uint64_t UInt64s __attribute__((vector_size(16)));

TR_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
TR_INLINE Doubles fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
TR_INLINE Floats sqrt(Floats a) { return vsqrtq_f32(a); }
TR_INLINE Doubles sqrt(Doubles a) { return vsqrtq_f64(a); }
TR_INLINE Floats floor(Floats a) { return vrndmq_f32(a); }
TR_INLINE Doubles floor(Doubles a) { return vrndmq_f64(a); }

// NEON's own treat NaN and zeros otherwise than scalar.h says.
template <class V>
TR_INLINE V min(V a, V b) {
  return a < b ? a : b;
}
template <class V>
TR_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

// Of lanes that are all ones or all zeros.
TR_INLINE uint32_t signs(Int32s a) { return vaddvq_s32(a & Int32s{1, 2, 4, 8}); }
TR_INLINE uint32_t signs(Int64s a) { return uint32_t(vaddvq_s64(a & Int64s{1, 2})); }

TR_INLINE UInt64s multiply_words(UInt64s a, UInt64s b) {
  return vmull_u32(vmovn_u64(a), vmovn_u64(b));
}

template <int Half>
TR_INLINE Doubles widen(Floats a, double) {
  return Half ? vcvt_high_f64_f32(a) : vcvt_f64_f32(vget_low_f32(a));
}
template <int Half>
TR_INLINE Int64s widen(Int32s a, int64_t) {
  return Half ? vmovl_high_s32(a) : vmovl_s32(vget_low_s32(a));
}
template <int Half>
TR_INLINE Doubles widen(Int32s a, double) {
  return vcvtq_f64_s64(widen<Half>(a, int64_t{}));
}
template <int Half>
TR_INLINE UInt64s widen(UInt32s a, uint64_t) {
  return Half ? vmovl_high_u32(a) : vmovl_u32(vget_low_u32(a));
}

TR_INLINE Floats narrow(Doubles a, Doubles b, float) {
  return vcvt_high_f32_f64(vcvt_f32_f64(a), b);
}
TR_INLINE Int32s narrow(Int64s a, Int64s b, int32_t) { return vmovn_high_s64(vmovn_s64(a), b); }
TR_INLINE Int32s narrow(Doubles a, Doubles b, int32_t) {
  return narrow(Int64s(vcvtq_s64_f64(a)), Int64s(vcvtq_s64_f64(b)), int32_t{});
}

TR_INLINE UInt32s load_halfwords(const uint16_t* from) {
  uint16x4_t halves;
  memcpy(&halves, from, sizeof halves);
  return vmovl_u16(halves);
}
TR_INLINE void store_halfwords(uint16_t* to, UInt32s a, UInt32s b) {
  vst1q_u16(to, vmovn_high_u32(vmovn_u32(a), b));
}
TR_INLINE Floats load_float16(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
TR_INLINE void store_float16(uint16_t* to, Floats a) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(a)));
}

}  // namespace native
}  // namespace torchrand::neon

#include "cpu/vector_lanes.h"
