// What the CUDA driver needs of the platform. tests/native/host_device.h offers the same on the
// host, so that the driver itself can be run without a GPU.
#pragma once
#define TR_TARGET cuda

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#undef NDEBUG
#include <cassert>

#include "core/one_lane.h"

#define TR_KERNEL __global__ __launch_bounds__(kThreads)
#define TR_LARGE_KERNEL __global__ __launch_bounds__(kThreads, 1)  // free to use every register
#define TR_BY_VALUE const __grid_constant__

namespace torchrand::cuda {

constexpr int kThreads = 256;

__device__ inline int64_t block_index() { return blockIdx.x; }
__device__ inline int thread_index() { return threadIdx.x; }

// A device assertion, for an integer result that has no NaN to show the fault with.
__device__ inline void refuse_element() {
  assert(!"torchrand: invalid value in a tensor parameter");
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("torchrand: CUDA error: ") + cudaGetErrorString(status));
  }
}

template <class... Args>
void launch(void (*kernel)(Args...), int64_t blocks, void* stream, const Same<Args>&... args) {
  if (blocks > INT32_MAX) check(cudaErrorInvalidConfiguration);
  kernel<<<unsigned(blocks), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(args...);
  check(cudaGetLastError());
}

}  // namespace torchrand::cuda
