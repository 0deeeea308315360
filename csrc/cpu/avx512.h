// Lanes for AVX-512 F, DQ, BW and VL.
#pragma once
#define TR_TARGET avx512

// GCC 12 warns of the undefined registers inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "core/scalar.h"

namespace torchrand::avx512 {

constexpr int kRegisterBytes = 64, kLanes = 64, kGroups = 4;

namespace native {

typedef int32_t Int32s __attribute__((vector_size(64)));
typedef uint32_t UInt32s __attribute__((vector_size(64)));
typedef int64_t Int64s __attribute__((vector_size(64)));
typedef uint64_t UInt64s __attribute__((vector_size(64)));

constexpr int kDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;

TR_INLINE __m512 fma(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(a, b, c); }
TR_INLINE __m512d fma(__m512d a, __m512d b, __m512d c) { return _mm512_fmadd_pd(a, b, c); }
TR_INLINE __m512 min(__m512 a, __m512 b) { return _mm512_min_ps(a, b); }
TR_INLINE __m512d min(__m512d a, __m512d b) { return _mm512_min_pd(a, b); }
TR_INLINE __m512 max(__m512 a, __m512 b) { return _mm512_max_ps(a, b); }
TR_INLINE __m512d max(__m512d a, __m512d b) { return _mm512_max_pd(a, b); }
TR_INLINE __m512 sqrt(__m512 a) { return _mm512_sqrt_ps(a); }
TR_INLINE __m512d sqrt(__m512d a) { return _mm512_sqrt_pd(a); }
TR_INLINE __m512 floor(__m512 a) { return _mm512_roundscale_ps(a, kDown); }
TR_INLINE __m512d floor(__m512d a) { return _mm512_roundscale_pd(a, kDown); }
TR_INLINE uint32_t signs(Int32s a) { return _mm512_movepi32_mask((__m512i)a); }
TR_INLINE uint32_t signs(Int64s a) { return _mm512_movepi64_mask((__m512i)a); }

TR_INLINE __m512i multiply_words(UInt64s a, UInt64s b) {
  return _mm512_mul_epu32((__m512i)a, (__m512i)b);
}

template <int Half>
TR_INLINE __m512d widen(__m512 a, double) {
  return _mm512_cvtps_pd(_mm512_extractf32x8_ps(a, Half));
}
template <int Half>
TR_INLINE __m512d widen(Int32s a, double) {
  return _mm512_cvtepi32_pd(_mm512_extracti32x8_epi32((__m512i)a, Half));
}
template <int Half>
TR_INLINE __m512i widen(Int32s a, int64_t) {
  return _mm512_cvtepi32_epi64(_mm512_extracti32x8_epi32((__m512i)a, Half));
}
template <int Half>
TR_INLINE __m512i widen(UInt32s a, uint64_t) {
  return _mm512_cvtepu32_epi64(_mm512_extracti32x8_epi32((__m512i)a, Half));
}

TR_INLINE __m512i join(__m256i low, __m256i high) {
  return _mm512_inserti32x8(_mm512_castsi256_si512(low), high, 1);
}
TR_INLINE __m512i narrow(__m512d a, __m512d b, float) {
  return join((__m256i)_mm512_cvtpd_ps(a), (__m256i)_mm512_cvtpd_ps(b));
}
TR_INLINE __m512i narrow(__m512d a, __m512d b, int32_t) {
  return join(_mm512_cvttpd_epi32(a), _mm512_cvttpd_epi32(b));
}
TR_INLINE __m512i narrow(Int64s a, Int64s b, int32_t) {
  return join(_mm512_cvtepi64_epi32((__m512i)a), _mm512_cvtepi64_epi32((__m512i)b));
}

TR_INLINE __m512i load_halfwords(const uint16_t* from) {
  return _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from));
}
TR_INLINE void store_halfwords(uint16_t* to, UInt32s a, UInt32s b) {
  const __m512i both = join(_mm512_cvtepi32_epi16((__m512i)a), _mm512_cvtepi32_epi16((__m512i)b));
  _mm512_storeu_si512(to, both);
}
TR_INLINE __m512 load_float16(const uint16_t* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from));
}
TR_INLINE void store_float16(uint16_t* to, __m512 a) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

// Not every CPU with AVX-512 has this instruction. It is written out, since the compiler's flag for
// it would let it appear anywhere.
#define TR_BFLOAT16_PAIRS
inline bool multiplies_pairs() { return __builtin_cpu_supports("avx512bf16"); }
TR_INLINE __m512 add_products_of_pairs(__m512 a, __m512 b, __m512 sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

}  // namespace native
}  // namespace torchrand::avx512

#include "cpu/vector_lanes.h"
