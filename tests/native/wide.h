// AVX-512's register and lane counts, with loops for its intrinsics, so that any CPU can run what
// depends on those counts.
#pragma once
#define TR_TARGET wide

#include "core/storage.h"

namespace torchrand::wide {

constexpr int kRegisterBytes = 64, kLanes = 64, kGroups = 4;

namespace native {

// The register whose lane i is lane(i).
template <class Lane>
auto make(Lane lane) {
  typedef decltype(lane(0)) Result __attribute__((vector_size(64)));
  Result result{};
  for (int i = 0; i < int(64 / sizeof result[0]); ++i) result[i] = lane(i);
  return result;
}

auto fma(auto a, auto b, auto c) {
  return make([&](int i) { return wide::fma(a[i], b[i], c[i]); });
}
auto min(auto a, auto b) {
  return make([&](int i) { return wide::min(a[i], b[i]); });
}
auto max(auto a, auto b) {
  return make([&](int i) { return wide::max(a[i], b[i]); });
}
auto sqrt(auto a) {
  return make([&](int i) { return wide::sqrt(a[i]); });
}
auto floor(auto a) {
  return make([&](int i) { return wide::floor(a[i]); });
}
auto multiply_words(auto a, auto b) {
  return make([&](int i) { return wide::multiply_words(a[i], b[i]); });
}

uint32_t signs(auto a) {
  uint32_t bits = 0;
  for (int i = 0; i < int(64 / sizeof a[0]); ++i) bits |= uint32_t(a[i] < 0) << i;
  return bits;
}

template <int Half, class To>
auto widen(auto a, To) {
  return make([&](int i) { return To(a[8 * Half + i]); });
}
template <class To>
auto narrow(auto a, auto b, To) {
  return make([&](int i) { return To(i < 8 ? a[i] : b[i - 8]); });
}

inline auto load_halfwords(const uint16_t* from) {
  return make([&](int i) { return uint32_t{from[i]}; });
}
inline auto load_float16(const uint16_t* from) {
  return make([&](int i) { return Float16{from[i]}.value(); });
}
void store_halfwords(uint16_t* to, auto a, auto b) {
  for (int i = 0; i < 32; ++i) to[i] = uint16_t(i < 16 ? a[i] : b[i - 16]);
}
void store_float16(uint16_t* to, auto a) {
  for (int i = 0; i < 16; ++i) to[i] = Float16::from(a[i]).bits;
}

}  // namespace native
}  // namespace torchrand::wide

#include "cpu/vector_lanes.h"
