// csrc/cuda/device.h for the host: a launch runs the real kernel for each thread in turn. That is
// faithful because threads, unless in a team, tell each other nothing that a result depends on.
#pragma once
#define TR_TARGET cuda_on_host

#include <stdexcept>

#include "core/one_lane.h"

#define TR_KERNEL(blocks)
#define TR_BY_VALUE const

namespace torchrand::cuda_on_host {

constexpr int kThreads = 256, kWarp = 32;
constexpr int64_t kResidentThreads = 16;  // so that small draws take turns too

inline int64_t current_block;
inline int current_thread;
inline int64_t block_index() { return current_block; }
inline int thread_index() { return current_thread; }

// A thread hears of the threads of its warp that ran before it, and sometimes goes along for
// nothing.
inline double warp_maximum;
inline bool any_in_warp(bool mine) { return mine || current_thread % 3 == 0; }
inline double max_in_warp(double mine) { return warp_maximum = max(warp_maximum, mine); }

template <class T>
T* global(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

inline uint32_t opaque(uint32_t x) { return x; }

template <int N>
void store_words(uintptr_t address, const uint32_t (&words)[N]) {
  if (address % sizeof words) throw std::runtime_error("misaligned address");
  memcpy(global<char>(address), words, sizeof words);
}

inline void refuse_element() { throw std::domain_error("device assertion"); }

// Of a huge launch, only the last few blocks run.
constexpr int64_t kHuge = 1 << 15, kFewBlocks = 32;

template <class... Args>
void launch(void (*kernel)(Args...), int64_t blocks, void*, const Same<Args>&... args) {
  if (blocks < 1 || blocks > INT32_MAX) throw std::runtime_error("invalid configuration");
  const int64_t first = blocks < kHuge ? 0 : blocks - kFewBlocks;
  // Backwards, since a GPU promises no order.
  for (current_block = blocks - 1; current_block >= first; --current_block) {
    for (current_thread = kThreads - 1; current_thread >= 0; --current_thread) {
      if (current_thread % kWarp == kWarp - 1) warp_maximum = -HUGE_VAL;
      kernel(args...);
    }
  }
}

// A team's kernel runs once, and each of its steps for every thread in turn.
constexpr int kTeam = 128;
#define TR_TEAM_KERNEL
#define TR_SHARED static

void together(auto step) {
  for (int thread = kTeam - 1; thread >= 0; --thread) step(thread);
}
inline void add_shared(uint64_t& sum, uint64_t amount) { sum += amount; }
template <class T>
void raise_shared(T& highest, T value) {
  highest = max(highest, value);
}

template <class... Args>
void launch_teams(void (*kernel)(Args...), int64_t teams, void*, const Same<Args>&... args) {
  for (current_block = teams - 1; current_block >= 0; --current_block) kernel(args...);
}

}  // namespace torchrand::cuda_on_host
