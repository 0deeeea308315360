// Asks the CPU which targets it can run. This file is compiled for the baseline.
#include "cpu/target.h"

namespace torchrand {

// clang-format off
namespace avx512 { extern const Target kTarget; }
namespace avx2 { extern const Target kTarget; }
namespace neon { extern const Target kTarget; }
namespace portable { extern const Target kTarget; }
// clang-format on

const Target* const* usable_targets() {
#if defined(__x86_64__)
  static const Target* const all[] = {&avx512::kTarget, &avx2::kTarget, &portable::kTarget,
                                      nullptr};
  __builtin_cpu_init();
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return all + 2;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return wide ? all : all + 1;
#elif defined(__aarch64__)
  static const Target* const all[] = {&neon::kTarget, &portable::kTarget, nullptr};
#else
  static const Target* const all[] = {&portable::kTarget, nullptr};
#endif
  return all;
}

}  // namespace torchrand
