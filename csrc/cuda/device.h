// What the CUDA driver needs of the platform: launches, warps, shared memory and assertions.
#pragma once
#define TR_TARGET cuda

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#undef NDEBUG
#include <cassert>

#include "core/one_lane.h"

// A kernel that may use as many registers as leave room for so many blocks on a multiprocessor.
#define TR_KERNEL(blocks) __global__ __launch_bounds__(kThreads, blocks)
#define TR_BY_VALUE const __grid_constant__

namespace torchrand::cuda {

constexpr int kThreads = 256, kWarp = 32;
// About as many threads as a large GPU runs at once. With fewer, none takes a second turn. Only
// the host reads it, and the tests' emulator lowers it so that small draws take turns too.
extern int64_t resident_threads;

__device__ inline int64_t block_index() { return blockIdx.x; }
__device__ inline int thread_index() { return threadIdx.x; }

// Every thread of the warp must make these calls together.
__device__ inline bool any_in_warp(bool mine) { return __any_sync(~0u, mine); }
__device__ inline double max_in_warp(double mine) {
#pragma unroll
  for (int lanes = kWarp / 2; lanes; lanes /= 2)
    mine = max(mine, __shfl_xor_sync(~0u, mine, lanes));
  return mine;
}

// An address in the device's memory, which the compiler would not know from an integer.
template <class T>
TR_INLINE T* global(uintptr_t address) {
#ifdef __CUDA_ARCH__
  return static_cast<T*>(__cvta_global_to_generic(address));
#else
  return reinterpret_cast<T*>(address);
#endif
}

// The same number, of whose origin the compiler then knows nothing.
TR_INLINE uint32_t opaque(uint32_t x) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(x));
#endif
  return x;
}

// With one instruction. The compiler would split a plain store, to share part of it with a branch.
template <int N>
TR_INLINE void store_words(uintptr_t address, const uint32_t (&x)[N]) {
#ifdef __CUDA_ARCH__
  if constexpr (N == 2) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(x[0]), "r"(x[1]));
  } else {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(x[0]), "r"(x[1]),
                 "r"(x[2]), "r"(x[3]));
  }
#endif
}

// A device assertion, for an integer result that has no NaN to show the fault with.
__host__ __device__ inline void refuse_element() {
  assert(!"torchrand: invalid value in a tensor parameter");
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("torchrand: CUDA error: ") + cudaGetErrorString(status));
  }
}

template <int Threads = kThreads, class... Args>
void launch(void (*kernel)(Args...), int64_t blocks, void* stream, const Same<Args>&... args) {
  if (blocks > INT32_MAX) check(cudaErrorInvalidConfiguration);
  kernel<<<unsigned(blocks), Threads, 0, static_cast<cudaStream_t>(stream)>>>(args...);
  check(cudaGetLastError());
}

// A team is a block or a warp, whose threads share memory. They all take the same steps, and
// differ, or write to that memory, only inside `together`.
constexpr int kLargeTeam = 512;  // twice as many would have too few registers each

template <int Team, class Step>
TR_INLINE void together(Step step) {
#ifdef __CUDA_ARCH__
  Team == kWarp ? __syncwarp() : __syncthreads();
  step(int(threadIdx.x % Team));
  Team == kWarp ? __syncwarp() : __syncthreads();
#endif
}

// In two halves, since shared memory has no atomic addition of 64 bits.
TR_INLINE void add_shared(uint64_t& sum, uint64_t amount) {
#ifdef __CUDA_ARCH__
  auto* const halves = reinterpret_cast<uint32_t*>(&sum);
  const uint32_t low = uint32_t(amount), carry = atomicAdd(halves, low) + low < low;
  if (const uint32_t high = uint32_t(amount >> 32) + carry) atomicAdd(halves + 1, high);
#endif
}

template <class T>
TR_INLINE void raise_shared(T& highest, T value) {
#ifdef __CUDA_ARCH__
  using Native = std::conditional_t<sizeof(T) == 8, long long, int>;
  atomicMax(reinterpret_cast<Native*>(&highest), Native(value));
#endif
}

}  // namespace torchrand::cuda
