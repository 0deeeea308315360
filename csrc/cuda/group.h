// A thread's share of the work: a group of elements that are consecutive along one axis, and so
// share Philox blocks where that axis follows the stream.
#pragma once

#include "core/axes.h"

namespace torchrand::TR_TARGET {

// Groups are numbered along the output's memory, so that neighbouring threads touch neighbouring
// elements even when a group lies across it.
struct Groups {
  int axis, length;
  int64_t count;

  static Groups along(const Work& work, int axis, int length) {
    Groups groups{axis, length, 1};
    for (int i = 0; i < work.axes; ++i) groups.count *= groups.steps(work, i);
    return groups;
  }

  TR_INLINE int64_t steps(const Work& work, int i) const {
    return i == axis ? (work.axis[i].size + length - 1) / length : work.axis[i].size;
  }
};

// Where a group starts in each operand, and how many elements it has.
struct Location {
  int64_t at[kOperands] = {};
  int size = 0;

  template <int N>
  TR_INLINE static Location of(const Work& work, int axis, uint64_t group) {
    Location found;
    for (int i = 0; i < work.axes; ++i) {
      const uint64_t steps = Groups{axis, N, 0}.steps(work, i);
      const uint64_t outer = group < steps ? 0 : group / steps;
      int64_t index = group - outer * steps;
      if (i == axis) index *= N, found.size = int(min(work.axis[i].size - index, N));
      found.move(work.axis[i], index);
      group = outer;
    }
    return found;
  }

  TR_INLINE void move(const Axis& axis, int64_t steps) {
    TR_UNROLL
    for (int i = 0; i < kOperands; ++i) at[i] += steps * axis.stride[i];
  }

  TR_INLINE Place place(const Work& work) const { return place_at(work, at[kKey], at[kPosition]); }
};

}  // namespace torchrand::TR_TARGET
