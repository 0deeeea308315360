// Deriving keys on the CPU, as split and fold_in do.
#pragma once

#include <numeric>

#include "ops/torch.h"
// Python's header comes first.
#include "distributions/child_key.h"

namespace torchrand::python {

inline Key child_key(Key parent, int64_t index) {
  const auto half = [&](int which) {
    return uint64_t(portable::ChildKey({}, int64_t(parent.seed), int64_t(parent.offset), index,
                                       2 * portable::kTagFoldIn + which)
                        .half);
  };
  return {half(0), half(1)};
}

// The children of `parents` at `indices`, which is one number or a view that broadcasts with their
// batch. The result is None if the two do not broadcast, or if torch has no memory.
inline Object children(const Torch& torch, const View& parents, View indices, portable::Tag tag) {
  static const int sampler = cpu::sampler_named("child_key");
  // Each operand of the sampler gets a last dimension, along which the result has a key's halves.
  std::vector<int64_t> key_sizes(parents.sizes.begin(), parents.sizes.end());
  std::vector<int64_t> index_sizes(indices.sizes.begin(), indices.sizes.end());
  std::vector<int64_t> index_strides(indices.strides.begin(), indices.strides.end());
  key_sizes.back() = 1, index_sizes.push_back(1), index_strides.push_back(0);
  indices.sizes = index_sizes, indices.strides = index_strides;
  int64_t parts[] = {2 * tag, 2 * tag + 1};
  const int64_t two[] = {2}, one[] = {1};
  auto* const seeds = static_cast<int64_t*>(parents.data);
  Request request{};
  request.sampler = sampler;
  request.params[0] = {seeds, DType::kInt64, key_sizes, parents.strides};
  request.params[1] = {seeds + parents.strides.back(), DType::kInt64, key_sizes, parents.strides};
  request.params[2] = indices;
  request.params[3] = {parts, DType::kInt64, two, one};

  const std::vector<int64_t> sizes = broadcast_shape(request.params);
  if (!broadcasts_to(key_sizes, sizes) || count_of(sizes) == 0) return Object(none());
  Object result = torch.empty_on_cpu(sizes, contiguous_strides(sizes), DType::kInt64);
  Argument out;
  if (!torch.read_new(result, set_of(DType::kInt64), out)) return Object(none());
  request.out = out;
  const WithoutGil others_run(count_of(sizes) > 2048);
  cpu::draw(describe(request));
  return result;
}

// Whether it is a plain int64 tensor on the CPU that is not empty.
inline bool read_integers(const Torch& torch, PyObject* object, Argument& tensor) {
  return torch.is_plain(object) && torch.read(object, set_of(DType::kInt64), tensor) &&
         tensor.device == kCpu && tensor.data && count_of(tensor.sizes) > 0;
}

inline bool read_parents(const Torch& torch, PyObject* object, Argument& keys) {
  return !torch.is_watched() && read_integers(torch, object, keys) && !keys.sizes.empty() &&
         keys.sizes.back() == 2;
}

// torchrand/_kernels/_entry.pyi describes these two.

inline Object fold_in(const Torch& torch, PyObject* keys, PyObject* data) {
  Argument parents, indices;
  const bool is_read =
      read_parents(torch, keys, parents) &&
      (read_number(data, DType::kInt64, indices.bits) || read_integers(torch, data, indices));
  return is_read ? children(torch, parents, indices, portable::kTagFoldIn) : Object(none());
}

inline Object split(const Torch& torch, PyObject* keys, PyObject* number) {
  constexpr int64_t kMost = 1 << 16;  // beyond which Python's share of the time is nothing
  Argument parents;
  int64_t count = 0;
  if (!read_parents(torch, keys, parents) || !read_integer(number, count) || count <= 0 ||
      count > kMost) {
    return Object(none());
  }
  std::vector<int64_t> indices(count), sizes(parents.sizes.size(), 1), strides = sizes;
  std::iota(indices.begin(), indices.end(), 0);
  sizes[0] = count;
  return children(torch, parents, {indices.data(), DType::kInt64, sizes, strides},
                  portable::kTagSplit);
}

}  // namespace torchrand::python
