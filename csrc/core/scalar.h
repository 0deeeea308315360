// The lane operations on a single lane. Every target includes this, after defining TR_TARGET, the
// namespace that keeps its code apart. Each operation is exact or rounded as IEEE 754 says, which
// is why all targets give the same bits.
#pragma once

#include <math.h>
#include <string.h>

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define TR_INLINE __host__ __device__ __forceinline__
#define TR_OUTLINE __host__ __device__ __noinline__ inline
#elif defined(__SANITIZE_ADDRESS__)  // forced inlining would take minutes to instrument
#define TR_INLINE inline
#define TR_OUTLINE inline
#else
#define TR_INLINE __attribute__((always_inline)) inline
#define TR_OUTLINE __attribute__((noinline)) inline
#endif
// For a rare case that starts afresh. A CPU would spill registers for it in the common case too.
#ifdef __CUDACC__
#define TR_APART TR_INLINE
#else
#define TR_APART TR_OUTLINE
#endif
#if defined(__CUDA_ARCH__)
#define TR_UNROLL _Pragma("unroll")
#define TR_ROLLED _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define TR_UNROLL
#define TR_ROLLED
#else
#define TR_UNROLL _Pragma("GCC unroll 16")
#define TR_ROLLED
#endif
#define TR_LAMBDA(...) (__VA_ARGS__) __attribute__((always_inline))
#define TR_RARELY(condition) __builtin_expect(!!(condition), 0)

namespace torchrand::TR_TARGET {

// An argument of this type is converted, and plays no part in deduction.
template <class T>
using Same = std::type_identity_t<T>;
template <class T>
using Signed = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
template <class T>
using Unsigned = std::make_unsigned_t<Signed<T>>;
template <class T>
concept Number = std::is_arithmetic_v<T>;
template <class T>
constexpr bool kIsFloat = std::is_same_v<T, float>;

template <class To, Number From>
TR_INLINE To reinterpret(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &x, sizeof to);
  return to;
}

template <class To, Number From>
TR_INLINE To convert(From x) {
  return static_cast<To>(x);
}

template <Number T>
TR_INLINE T select(bool mask, T yes, Same<T> no) {
  return mask ? yes : no;
}

TR_INLINE bool any(bool mask) { return mask; }

// For an x that is not NaN.
template <Number T>
TR_INLINE bool any_below(T x, Same<T> limit) {
  return x < limit;
}

// Of lanes of T that are all equal.
template <Number T>
TR_INLINE T first_lane(const auto& lanes) {
  T first;
  memcpy(&first, &lanes, sizeof first);
  return first;
}

// Both give b where either is NaN.
template <Number T>
TR_INLINE T min(T a, Same<T> b) {
  return a < b ? a : b;
}
template <Number T>
TR_INLINE T max(T a, Same<T> b) {
  return a > b ? a : b;
}

template <Number T>
TR_INLINE T fma(T a, Same<T> b, Same<T> c) {
  if constexpr (kIsFloat<T>) return ::fmaf(a, b, c);
  else return ::fma(a, b, c);
}

template <Number T>
TR_INLINE T sqrt(T x) {
  if constexpr (kIsFloat<T>) return ::sqrtf(x);
  else return ::sqrt(x);
}

template <Number T>
TR_INLINE T floor(T x) {
  if constexpr (kIsFloat<T>) return ::floorf(x);
  else return ::floor(x);
}

template <Number T>
TR_INLINE T abs(T x) {
  if constexpr (kIsFloat<T>) return ::fabsf(x);
  else return ::fabs(x);
}

// The whole product of the low 32 bits of each.
TR_INLINE uint64_t multiply_words(uint64_t a, uint64_t b) {
#ifdef __CUDA_ARCH__  // or the compiler multiplies 64 bits, and leaves an addition of zero behind
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(uint32_t(a)), "r"(uint32_t(b)));
  return product;
#else
  return uint64_t{static_cast<uint32_t>(a)} * static_cast<uint32_t>(b);
#endif
}

// The high 32 bits, in the low 32. Vector lanes leave anything above them.
TR_INLINE uint64_t high_word(uint64_t x) { return x >> 32; }

}  // namespace torchrand::TR_TARGET
