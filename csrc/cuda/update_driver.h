// The host side of an update: it deals the tensors out to launches.
#pragma once

#include "cuda/driver.h"
#include "cuda/update_kernels.h"
#include "updates/all.h"

namespace torchrand::TR_TARGET {

// Returns whether the tensor is one run of memory and of the stream, in every operand.
template <class U>
bool make_dense(const TensorUpdate& tensor, DenseTensor& dense) {
  const Work& work = tensor.work;
  const Axis& axis = work.axis[0];
  bool is_dense = work.axes == 2 && work.axis[1].size == 1 && (axis.size == 1 || runs_along(axis));
  dense = {{}, axis.size, work.start, tensor.own, {}, true};
  for (int slot = 0; slot <= U::kReads; ++slot) {
    const int operand = slot ? kInput + slot - 1 : kOut;
    is_dense &= axis.size == 1 || axis.stride[operand] == 1;
    dense.address[slot] = uintptr_t(work.data[operand]), dense.dtype[slot] = work.dtype[operand];
    dense.is_aligned &= dense.address[slot] % 16 == 0;
  }
  return is_dense;
}

template <class U>
void launch_strided(const ListNumbers& shared, TensorUpdate tensor, void* stream) {
  Work& work = tensor.work;
  int axis = stream_axis(work);
  if (axis < 0) {  // as in a window that is one element wide
    if (work.axes == kMaxAxes) throw std::length_error("torchrand: too many dimensions");
    work.axis[axis = work.axes++] = {1, {}};
  }
  const Groups groups = Groups::along(work, axis, kUpdateGroup);
  launch(strided_kernel<U>, blocks_for(groups.count), stream, shared, tensor, groups);
}

// Takes those of the list's tensors that are computed in U's precision.
template <class U>
void update_with(const ListUpdate& list, void* stream) {
  DenseList dense{list.shared, 0, {}, {}};
  int64_t blocks = 0;
  const auto flush = [&] {
    if (dense.count) launch(list_kernel<U>, blocks, stream, dense);
    dense.count = 0, blocks = 0;
  };
  for (int64_t i = 0; i < list.count; ++i) {
    const TensorUpdate& tensor = list.tensors[i];
    if ((tensor.work.dtype[kOut] == DType::kFloat64) == kIsFloat<typename U::Value>) continue;
    if (!make_dense<U>(tensor, dense.tensors[dense.count])) {
      launch_strided<U>(list.shared, tensor, stream);
      continue;
    }
    dense.first_block[dense.count] = int32_t(blocks);
    blocks += (dense.tensors[dense.count].size + kUpdateBlock - 1) / kUpdateBlock;
    if (++dense.count == DenseList::kMost) flush();
  }
  flush();
}

}  // namespace torchrand::TR_TARGET
