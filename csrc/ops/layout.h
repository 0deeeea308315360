// From shapes and strides to a Work. It knows nothing of torch, so the host checks of the kernels
// go through it too. It throws for anything that could make a driver leave its memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "core/work.h"

namespace torchrand {

using Extents = std::span<const int64_t>;

// A tensor. With no data, it is a number: `bits`, as the sampler's Param type.
struct View {
  void* data = nullptr;
  DType dtype = DType::kFloat64;
  Extents sizes, strides;
  uint64_t bits = 0;
};

struct Request {
  int sampler;
  View out, key;  // the key's last dimension is (seed, offset); with no data it is `single_key`
  Key single_key{};
  View inputs[kMaxInputs], params[kMaxParams];
  // The shape of the whole draw, in which a 1 serves a whole axis, and where `out` starts in it.
  // Empty means out's own shape, and 0.
  Extents whole, start;
  // Whether each element of `out` covers kPackedBits positions along the last dimension. The window
  // counts positions, and the last element of a row may overhang it.
  bool packs = false;
  int64_t segments = 0;
  std::vector<int64_t> kept_extents;  // the memory of any Extents that were derived from the rest
};

inline void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("torchrand: ") + what);
}

// The sampler of this name; of two, the one with the wanted precision.
inline int find_sampler(std::span<const Signature> all, std::string_view name, bool wide) {
  int found = -1;
  for (int i = 0; i < int(all.size()) && (found < 0 || wide); ++i) {
    if (name.starts_with(*all[i].name) && name == all[i].name) found = i;
  }
  require(found >= 0, "no such sampler");
  return found;
}

inline int64_t count_of(Extents sizes) {
  uint64_t count = 1;  // an empty tensor's other sizes may overflow
  for (const int64_t size : sizes) count *= size;
  return int64_t(count);
}

// The shape to which the views broadcast, if they do.
template <class Views>
std::vector<int64_t> broadcast_shape(const Views& views) {
  std::vector<int64_t> sizes;
  for (const View& view : views) {
    const Extents own = view.sizes;
    if (own.size() > sizes.size()) sizes.insert(sizes.begin(), own.size() - sizes.size(), 1);
    for (size_t back = 1; back <= own.size(); ++back) {
      if (own[own.size() - back] != 1) sizes[sizes.size() - back] = own[own.size() - back];
    }
  }
  return sizes;
}

// The strides of a contiguous tensor of this shape.
inline std::vector<int64_t> contiguous_strides(Extents sizes) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (int i = int(sizes.size()) - 1; i > 0; --i)
    strides[i - 1] = uint64_t(strides[i]) * std::max<int64_t>(sizes[i], 1);
  return strides;
}

// The stride of `view` along out's dimension `dim`, when its first dimension is out's `first`.
inline int64_t stride_along(const View& view, int dims, int first, int dim, int64_t size) {
  const int own = dim - first;
  if (own < 0 || own >= dims || view.sizes[own] == 1) return 0;
  require(view.sizes[own] == size, "an operand does not broadcast to the result");
  return view.strides[own];
}

// Orders the axes by the output's memory, and merges those that every operand runs straight across.
inline void set_axes(Work& work, std::vector<Axis>& axes) {
  const auto is_finer = [](const Axis& a, const Axis& b) {
    return a.stride[kOut] < b.stride[kOut];
  };
  if (!std::ranges::is_sorted(axes, is_finer)) std::ranges::stable_sort(axes, is_finer);
  work.axes = 0;
  for (const Axis& axis : axes) {
    Axis* inner = work.axes ? &work.axis[work.axes - 1] : nullptr;
    bool adjoins = inner;
    for (int i = 0; adjoins && i < kOperands; ++i) {
      adjoins = uint64_t(axis.stride[i]) == uint64_t(inner->stride[i]) * inner->size;
    }
    if (adjoins) {
      inner->size *= axis.size;
    } else {
      require(work.axes < kMaxAxes, "a tensor has more than 25 dimensions that cannot be merged");
      work.axis[work.axes++] = axis;
    }
  }
  while (work.axes < 2) work.axis[work.axes++] = {1, {}};
}

// Turns a request whose output is contiguous, of shape (*rows, segments, 2), into one that takes an
// Argmax of each segment of the input's (*rows, classes).
inline void make_argmax(Request& request) {
  View& out = request.out;
  std::vector<int64_t>& strides = request.kept_extents;
  const Extents shape = request.inputs[0].sizes;
  const int rows = int(shape.size()) - 1;
  require(rows >= 0 && int(out.sizes.size()) == rows + 2 && out.dtype == DType::kFloat64 &&
              std::equal(shape.begin(), shape.end() - 1, out.sizes.begin()) && shape.back() > 0 &&
              out.sizes[rows] > 0 && out.sizes.back() == 2 && request.whole.empty() &&
              request.start.empty() && int(request.key.sizes.size()) <= rows + 1,
          "malformed argmax");
  request.segments = out.sizes[rows];
  strides.assign(rows + 1, 0);
  for (int64_t dim = rows - 1, stride = 2 * request.segments; dim >= 0; stride *= shape[dim--]) {
    strides[dim] = stride;
  }
  out.sizes = shape, out.strides = strides;
}

// Has a request whose output is contiguous, and whose parameters are the same along a row, keep its
// rows apart. Positions that stay along a row and move between rows let no axis merge with it.
inline void make_filter(Request& request) {
  const Extents shape = request.out.sizes;
  require(!shape.empty() && request.whole.empty() && request.start.empty(), "malformed filter");
  request.kept_extents.assign(shape.begin(), shape.end() - 1);
  request.kept_extents.push_back(1);
  request.whole = request.kept_extents, request.segments = 1;
}

inline Work describe(const Request& request) {
  Work work;
  const View* views[kOperands] = {&request.out, &request.key};
  for (int i = 0; i < kMaxInputs; ++i) views[kInput + i] = &request.inputs[i];
  for (int i = 0; i < kMaxParams; ++i) views[kParam + i] = &request.params[i];
  for (int i = 0; i < kMaxParams; ++i) work.constant[i] = request.params[i].bits;
  for (int i = 0; i < kOperands; ++i) {
    work.data[i] = views[i] ? views[i]->data : nullptr;
    work.dtype[i] = views[i] ? views[i]->dtype : DType::kInt64;
  }
  work.sampler = request.sampler;
  work.key = request.single_key;
  work.key_gap = request.key.data ? request.key.strides.back() : 0;
  work.start = 0;
  work.segments = request.segments;

  const Extents sizes = request.out.sizes, whole = request.whole.empty() ? sizes : request.whole;
  const int dims = int(sizes.size()), batch = std::max(int(request.key.sizes.size()) - 1, 0);
  require(batch <= dims, "the key has more batch dimensions than the result");
  require(int(whole.size()) == dims && (request.start.empty() || int(request.start.size()) == dims),
          "the window or mask does not have the result's number of dimensions");
  for (int i = kInput; i < kOperands; ++i) {
    require(int(views[i]->sizes.size()) <= dims, "an operand has more dimensions than the result");
  }

  std::vector<Axis> axes;
  axes.reserve(dims);
  if (request.packs) axes.push_back({kPackedBits, {}}), axes[0].stride[kPosition] = 1;
  // Without a limit to their reach, rows may merge.
  const bool has_reach = request.packs && std::bit_cast<double>(work.constant[1]) < HUGE_VAL;
  int64_t positions = 1;
  for (int dim = dims - 1; dim >= 0; --dim) {
    Axis axis{sizes[dim], {}};
    axis.stride[kOut] = request.out.strides[dim];
    axis.stride[kKey] = stride_along(request.key, batch, 0, dim, axis.size);
    for (int i = kInput; i < kOperands; ++i) {
      const int own = int(views[i]->sizes.size());
      axis.stride[i] = stride_along(*views[i], own, dims - own, dim, axis.size);
    }
    if (has_reach && dim >= dims - 2) axis.stride[kSlack] = dim == dims - 1 ? -kPackedBits : 1;
    if (dim >= batch && whole[dim] != 1) {
      const int64_t start = request.start.empty() ? 0 : request.start[dim];
      const int64_t covers = request.packs && dim == dims - 1 ? kPackedBits : 1;
      const int64_t length = (axis.size - 1) * covers + 1;
      require(start >= 0 && whole[dim] >= length && start <= whole[dim] - length,
              "the window lies outside its shape");
      axis.stride[kPosition] = positions * covers;
      work.start += uint64_t(start) * positions;
      require(!__builtin_mul_overflow(positions, whole[dim], &positions),
              "the draw has 2^63 elements or more");
    }
    if (axis.size != 1 || (work.segments && dim == dims - 1)) axes.push_back(axis);
  }
  set_axes(work, axes);
  return work;
}

}  // namespace torchrand
