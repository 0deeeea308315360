// One pass of attention on the CPU, through the entry: from tensors to an AttentionWork.
#pragma once

#include "ops/torch.h"

namespace torchrand::python {

// torchrand/_kernels/_entry.pyi describes the arguments. It returns false for a tensor that it
// cannot read, and throws for shapes that do not fit.
inline bool attend(const Torch& torch, PyObject* tensors, PyObject* window, PyObject* numbers) {
  using W = AttentionWork;
  W work{};
  int is_causal;
  if (!PyArg_ParseTuple(numbers, "dpdd", &work.p, &is_causal, &work.q_scale, &work.k_scale))
    throw Error{};
  std::optional<std::vector<int64_t>> whole, start;
  require(PyTuple_Check(tensors) && PyTuple_Size(tensors) == W::kPositions &&
              PyTuple_Check(window) && PyTuple_Size(window) == 2 &&
              read_extents(PyTuple_GetItem(window, 0), whole) &&
              read_extents(PyTuple_GetItem(window, 1), start) && work.p >= 0 && work.p <= 1,
          "malformed attention");
  work.is_causal = is_causal, work.is_backward = PyTuple_GetItem(tensors, W::kDq) != Py_None;

  static constexpr int64_t kOneKey[] = {2};
  Argument parts[W::kParts];
  for (int k = 0; k < W::kPositions; ++k) {
    PyObject* const object = PyTuple_GetItem(tensors, k);
    const bool is_gradient = k >= W::kDq && k <= W::kDv;
    if (object == Py_None && (is_gradient ? !work.is_backward : k == W::kMask || k == W::kDmask))
      continue;
    if (k == W::kKeys && read_key(object, work.key)) {
      parts[k].sizes = kOneKey, parts[k].strides = kOneKey;
      continue;
    }
    const DTypeSet dtypes = k == W::kKeys
                                ? set_of(DType::kInt64) | set_of(DType::kUInt64)
                                : portable::kFloating | (k == W::kMask) * set_of(DType::kBool);
    if (!torch.read(object, dtypes, parts[k]) || parts[k].device != kCpu) return false;
    require(parts[k].data, "attention's operands must not be empty");
    work.part[k].data = parts[k].data, work.part[k].dtype = parts[k].dtype;
  }

  const Extents q = parts[W::kQ].sizes, k = parts[W::kK].sizes, v = parts[W::kV].sizes;
  const int dims = int(q.size()), group = dims - 3;
  Argument& keys = parts[W::kKeys];
  const int batch = int(keys.sizes.size()) - 1;
  require(dims >= 3 && dims <= kMaxAxes && int(k.size()) == dims && int(v.size()) == dims &&
              int(whole->size()) == dims && int(start->size()) == dims &&
              q[group] % k[group] == 0 && batch >= 0 && batch <= dims && keys.sizes.back() == 2,
          "attention's operands do not have the same dimensions");
  work.axes = dims - 2, work.heads = q[group] / k[group];
  work.queries = q[dims - 2], work.keys = k[dims - 2];
  work.width = q.back(), work.value_width = v.back();
  require(std::max({work.keys, work.width, work.value_width}) <= kMostAttended,
          "attention has too many keys, or too wide a head");
  const bool is_wide = parts[W::kQ].dtype == DType::kFloat64;
  require(!parts[W::kDmask].data ||
              parts[W::kDmask].dtype == (is_wide ? DType::kFloat64 : DType::kFloat32),
          "the mask's gradient has the wrong dtype");
  work.key_gap = keys.strides.back();
  keys.sizes = keys.sizes.first(batch);

  int64_t positions = 1;
  for (int dim = dims - 1; dim >= 0; --dim) {
    const int64_t of_weights = dim == dims - 1 ? work.keys : q[dim];
    for (int part = 0; part < W::kParts; ++part) {
      const bool has_keys = part == W::kK || part == W::kDk,
                 has_values = part == W::kV || part == W::kDv;
      const bool is_shared = has_keys || has_values;
      int64_t size = is_shared && dim >= group ? k[dim] : q[dim], stride = 0;
      if (dim == dims - 1) {
        size = has_values || part == W::kResult              ? work.value_width
               : has_keys || part == W::kQ || part == W::kDq ? work.width
                                                             : work.keys;
      }
      if (const View& view = parts[part]; view.data) {
        require(part == W::kKeys || int(view.sizes.size()) == dims, "malformed attention");
        stride = stride_along(view, int(view.sizes.size()), 0, dim, size);
      } else if (part == W::kPositions && dim >= batch) {
        require((*start)[dim] <= (*whole)[dim] - of_weights, "the window lies outside its shape");
        stride = positions, work.start += uint64_t((*start)[dim]) * positions;
        require(!__builtin_mul_overflow(positions, (*whole)[dim], &positions),
                "the draw has 2^63 elements or more");
      }
      if (dim > group) {
        (dim == dims - 1 ? work.part[part].column : work.part[part].row) = stride;
        continue;
      }
      const bool has_heads = dim == group && !is_shared;
      if (has_heads) work.part[part].head = stride;
      work.axis[dim].size = dim == group ? k[dim] : q[dim];
      work.axis[dim].stride[part] = int64_t(uint64_t(stride) * (has_heads ? work.heads : 1));
    }
  }
  const WithoutGil others_run(true);
  cpu::attend(work);
  return true;
}

}  // namespace torchrand::python
