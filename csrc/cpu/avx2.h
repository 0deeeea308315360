// Lanes for AVX2, with FMA and F16C.
#pragma once
#define TR_TARGET avx2

#include <immintrin.h>

#include "core/scalar.h"

namespace torchrand::avx2 {

constexpr int kRegisterBytes = 32, kLanes = 32, kGroups = 3;

namespace native {

typedef int32_t Int32s __attribute__((vector_size(32)));
typedef uint32_t UInt32s __attribute__((vector_size(32)));
typedef int64_t Int64s __attribute__((vector_size(32)));
typedef uint64_t UInt64s __attribute__((vector_size(32)));

TR_INLINE __m256 fma(__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); }
TR_INLINE __m256d fma(__m256d a, __m256d b, __m256d c) { return _mm256_fmadd_pd(a, b, c); }
TR_INLINE __m256 min(__m256 a, __m256 b) { return _mm256_min_ps(a, b); }
TR_INLINE __m256d min(__m256d a, __m256d b) { return _mm256_min_pd(a, b); }
TR_INLINE __m256 max(__m256 a, __m256 b) { return _mm256_max_ps(a, b); }
TR_INLINE __m256d max(__m256d a, __m256d b) { return _mm256_max_pd(a, b); }
TR_INLINE __m256 sqrt(__m256 a) { return _mm256_sqrt_ps(a); }
TR_INLINE __m256d sqrt(__m256d a) { return _mm256_sqrt_pd(a); }
TR_INLINE __m256 floor(__m256 a) { return _mm256_floor_ps(a); }
TR_INLINE __m256d floor(__m256d a) { return _mm256_floor_pd(a); }
TR_INLINE uint32_t signs(Int32s a) { return _mm256_movemask_ps((__m256)a); }
TR_INLINE uint32_t signs(Int64s a) { return _mm256_movemask_pd((__m256d)a); }

TR_INLINE __m256i multiply_words(UInt64s a, UInt64s b) {
  return _mm256_mul_epu32((__m256i)a, (__m256i)b);
}

template <int Half>
TR_INLINE __m256d widen(__m256 a, double) {
  return _mm256_cvtps_pd(_mm256_extractf128_ps(a, Half));
}
template <int Half>
TR_INLINE __m256d widen(Int32s a, double) {
  return _mm256_cvtepi32_pd(_mm256_extracti128_si256((__m256i)a, Half));
}
template <int Half>
TR_INLINE __m256i widen(Int32s a, int64_t) {
  return _mm256_cvtepi32_epi64(_mm256_extracti128_si256((__m256i)a, Half));
}
template <int Half>
TR_INLINE __m256i widen(UInt32s a, uint64_t) {
  return _mm256_cvtepu32_epi64(_mm256_extracti128_si256((__m256i)a, Half));
}

TR_INLINE __m256 narrow(__m256d a, __m256d b, float) {
  return _mm256_set_m128(_mm256_cvtpd_ps(b), _mm256_cvtpd_ps(a));
}
TR_INLINE __m256i narrow(__m256d a, __m256d b, int32_t) {
  return _mm256_set_m128i(_mm256_cvttpd_epi32(b), _mm256_cvttpd_epi32(a));
}
TR_INLINE __m256i narrow(Int64s a, Int64s b, int32_t) {
  return _mm256_permute4x64_epi64((__m256i)_mm256_shuffle_ps((__m256)a, (__m256)b, 0x88), 0xD8);
}

TR_INLINE __m256i load_halfwords(const uint16_t* from) {
  return _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from));
}
TR_INLINE void store_halfwords(uint16_t* to, UInt32s a, UInt32s b) {
  const __m256i packed = _mm256_packus_epi32((__m256i)a, (__m256i)b);
  _mm256_storeu_si256((__m256i*)to, _mm256_permute4x64_epi64(packed, 0xD8));
}
TR_INLINE __m256 load_float16(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
}
TR_INLINE void store_float16(uint16_t* to, __m256 a) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace native
}  // namespace torchrand::avx2

#include "cpu/vector_lanes.h"
