// Lanes for any CPU: one element at a time, in standard C++.
#pragma once
#define TR_TARGET portable

#include "core/one_lane.h"
#include "core/storage.h"

namespace torchrand::portable {

TR_INLINE uint64_t lane_bits(bool mask) { return mask; }

template <class T>
TR_INLINE T fold(T x, auto) {
  return x;
}

template <class T>
TR_INLINE T load(const T* from) {
  T x;
  memcpy(&x, from, sizeof x);
  return x;
}
template <class T>
TR_INLINE void store(T* to, T x) {
  memcpy(to, &x, sizeof x);
}

TR_INLINE uint32_t load_halfwords(const uint16_t* from) { return load(from); }
TR_INLINE void store_halfwords(uint16_t* to, uint32_t x) { store(to, uint16_t(x)); }
TR_INLINE float load_float16(const uint16_t* from) { return Float16{load(from)}.value(); }
TR_INLINE void store_float16(uint16_t* to, float x) { store(to, Float16::from(x).bits); }

constexpr int kGroup = 1, kGroups = 2;
using Group = uint64_t;

TR_INLINE Group load_group(const uint64_t* from) { return *from; }
TR_INLINE Group in_block_order(Group a) { return a; }

TR_INLINE void store_blocks(uint32_t* to, Group a, Group b, Group c, Group d) {
  to[0] = uint32_t(a), to[1] = uint32_t(b), to[2] = uint32_t(c), to[3] = uint32_t(d);
}

}  // namespace torchrand::portable
