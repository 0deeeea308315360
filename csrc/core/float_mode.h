// Rounding to nearest with subnormals kept, on the calling host thread, for the life of a
// FloatMode. torch.set_flush_denormal would otherwise change the results of one thread.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#include <cfenv>
#endif

namespace torchrand::TR_TARGET {

class FloatMode {
 public:
  FloatMode(const FloatMode&) = delete;

#if defined(__x86_64__)
  FloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  ~FloatMode() { _mm_setcsr(saved_); }

 private:
  uint32_t saved_;
#elif defined(__aarch64__)
  FloatMode() { asm volatile("mrs %0, fpcr\n\tmsr fpcr, xzr" : "=r"(saved_)::"memory"); }
  ~FloatMode() { asm volatile("msr fpcr, %0" ::"r"(saved_) : "memory"); }

 private:
  uint64_t saved_;
#else
  FloatMode() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~FloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace torchrand::TR_TARGET
