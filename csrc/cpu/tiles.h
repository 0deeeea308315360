// Cuts the work into tiles: rows by columns of elements, small enough to stay in the L1 cache.
// Columns follow the output's memory. Rows follow the stream where the columns do not, so that a
// transposed tensor wastes neither cache lines nor Philox blocks.
#pragma once

#include "core/axes.h"
#include "cpu/target.h"

namespace torchrand::TR_TARGET {

TR_INLINE int64_t round_up(int64_t x, int64_t step) { return (x + step - 1) / step * step; }

// Calls visit(begin, end) on pieces of [0, count), on the pool's threads.
template <class Visit>
void in_pieces(ParallelFor parallel_for, int64_t count, int64_t grain, const Visit& visit) {
  const Task task = [](int64_t begin, int64_t end, const void* context) {
    (*static_cast<const Visit*>(context))(begin, end);
  };
  parallel_for(count, grain, task, &visit);
}

struct Tile {
  Axis columns, rows;
  int64_t at[kOperands];  // where the first element is, in each operand

  int size() const { return int(columns.size * rows.size); }
  int64_t offset(int operand, int64_t row, int64_t column) const {
    return at[operand] + row * rows.stride[operand] + column * columns.stride[operand];
  }
  bool is_dense(int operand) const {
    return (columns.size == 1 || columns.stride[operand] == 1) &&
           (rows.size == 1 || rows.stride[operand] == columns.size);
  }
};

class Tiling {
 public:
  // A tile has at most `most` elements.
  Tiling(const Work& work, int64_t most) : axes_(work.axes) {
    axis_[0] = work.axis[0];
    for (int i = 1; i < axes_; ++i) axis_[i] = work.axis[i], extent_[i] = 1;
    const bool across = !runs_along(axis_[0]) && !repeats_along(axis_[0]);
    int rows = 1;
    for (int i = 2; i < axes_; ++i) {
      const bool too_few =
          axis_[0].size * axis_[rows].size < 64 && axis_[i].size > axis_[rows].size;
      if (too_few || (across && runs_along(axis_[i]))) rows = i;
    }
    axis_[1] = work.axis[rows], axis_[rows] = work.axis[1];

    // Few rows are best for the memory, but waste more of each block where they start inside one.
    const int tall = (work.start | axis_[0].stride[kPosition]) % 8 ? 32 : 8;
    const int64_t widest = across && runs_along(axis_[1]) ? most / min(axis_[1].size, tall) : most;
    extent_[0] = min(axis_[0].size, widest);
    const int64_t tallest = most / extent_[0];
    extent_[1] = min(axis_[1].size, across && tallest > 8 ? tallest / 8 * 8 : tallest);
    for (int i = 0; i < axes_; ++i) {
      steps_[i] = (axis_[i].size + extent_[i] - 1) / extent_[i];
      count_ *= steps_[i];
    }
  }

  int64_t count() const { return count_; }
  // How many tiles hold about this many elements.
  int64_t tiles_of(int64_t elements) const { return elements / (extent_[0] * extent_[1]); }

  template <class Visit>
  void for_each(int64_t begin, int64_t end, Visit visit) const {
    int64_t step[kMaxAxes] = {};
    for (int64_t i = 0, rest = begin; rest; rest /= steps_[i++]) step[i] = rest % steps_[i];
    Tile tile{axis_[0], axis_[1], {}};
    const auto move = [&](int axis, int64_t steps) {
      const int64_t elements = steps * extent_[axis];
      for (int i = 0; i < kOperands; ++i) tile.at[i] += elements * axis_[axis].stride[i];
    };
    for (int i = 0; i < axes_; ++i) move(i, step[i]);
    for (int64_t done = begin; done < end; ++done) {
      tile.columns.size = min(extent_[0], axis_[0].size - step[0] * extent_[0]);
      tile.rows.size = min(extent_[1], axis_[1].size - step[1] * extent_[1]);
      visit(tile);
      int i = 0;
      for (; i < axes_ && step[i] + 1 == steps_[i]; step[i++] = 0) move(i, -step[i]);
      if (i < axes_) move(i, 1), ++step[i];
    }
  }

 private:
  int axes_;
  Axis axis_[kMaxAxes];
  int64_t extent_[kMaxAxes], steps_[kMaxAxes], count_ = 1;
};

}  // namespace torchrand::TR_TARGET
