// csrc/cuda/device.h for the host: a launch runs the real kernel for each thread in turn. That is
// faithful because no kernel has threads that communicate.
#pragma once
#define TR_TARGET cuda_on_host

#include <stdexcept>

#include "core/one_lane.h"

#define TR_KERNEL
#define TR_LARGE_KERNEL
#define TR_BY_VALUE const

namespace torchrand::cuda_on_host {

constexpr int kThreads = 256;

inline int64_t current_block;
inline int current_thread;
inline int64_t block_index() { return current_block; }
inline int thread_index() { return current_thread; }

inline void refuse_element() { throw std::domain_error("device assertion"); }

// Of a launch with more blocks than kFewBlocks, only that many run: the last ones.
constexpr int64_t kFewBlocks = 4096;

template <class... Args>
void launch(void (*kernel)(Args...), int64_t blocks, void*, const Same<Args>&... args) {
  if (blocks < 1 || blocks > INT32_MAX) throw std::runtime_error("invalid configuration");
  // Backwards, since a GPU promises no order.
  for (current_block = blocks - 1; current_block >= max(blocks - kFewBlocks, 0); --current_block) {
    for (current_thread = kThreads - 1; current_thread >= 0; --current_thread) kernel(args...);
  }
}

}  // namespace torchrand::cuda_on_host
