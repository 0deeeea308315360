// How the vector kernel's threads share out the work. A thread finds its first group of elements,
// which takes divisions, and loads its key. It then takes turns, each a fixed step from the last.
#pragma once

#include "cuda/transfer.h"
#include "cuda/words.h"

namespace torchrand::TR_TARGET {

constexpr int kMostTurns = 16;

// The operands that are tensors of elements. Their strides in a Sweep are in bytes.
TR_INLINE bool is_in_memory(int operand) { return operand != kKey && operand != kPosition; }

struct Sweep {
  // Its axes count threads, in the order of the output's memory.
  Work work;
  int64_t threads;

  // The axis that groups lie along. `group` has its size, and the strides of one element.
  int group_axis;
  Axis group;
  uint64_t whole_below;  // the index from which a group overhangs the end

  // The axis that turns go along. `turn` has its size, and the strides of one turn.
  int turn_axis, most_turns;
  Axis turn;
  int64_t turn_spacing, turn_step, index_step;

  // An operand's group is chunked if its address has none of these bits. All ones mean never.
  uintptr_t misalignment[kOperands];
  // Groups are moved back until they are aligned in the output, if these bits of its address say
  // that they are not. The first of a row then overhangs.
  unsigned lead_bits, log_out_bytes;
};

// Plans a Sweep for groups of `length` elements. Its counts along an axis are of groups or
// elements.
class SweepPlanner {
 public:
  SweepPlanner(const Work& work, int axis, int length) : length_(length) {
    sweep_.work = work, sweep_.group_axis = axis;
    for (int k = 0; k < kOperands; ++k) {
      bytes_[k] = is_in_memory(k) ? size_of(work.dtype[k]) : 1;
      for (int i = 0; i < work.axes; ++i) axis_at(i).stride[k] *= bytes_[k];
    }
    sweep_.group = axis_at(axis);
    sweep_.whole_below = uint64_t(max(sweep_.group.size - length + 1, 0));
    sweep_.log_out_bytes = __builtin_ctz(bytes_[kOut]);
  }

  // For a stream that runs or repeats along the groups. A turn goes far, so that neighbouring
  // threads stay neighbours, and by whole blocks and chunks, so that a thread's alignment never
  // changes.
  const Sweep& along() {
    cut_into_groups(true);
    const int turns = int(max(min(count_threads() / resident_threads, kMostTurns), 1));
    const auto starts_along = [&](int i) {
      const int64_t starts = ceiling(axis_at(i).size, turns);
      return i == sweep_.group_axis ? max(starts, 8) : ceiling(starts, 16) * 16;
    };
    const auto turns_along = [&](int i) {
      return axis_at(i).stride[kKey] ? 0 : ceiling(axis_at(i).size, starts_along(i));
    };
    int best = sweep_.group_axis;
    for (int i = 0; i < sweep_.work.axes; ++i) best = turns_along(i) > turns_along(best) ? i : best;
    return take_turns(best, turns, 1, starts_along(best));
  }

  // For a stream that runs along `axis`, across the groups. Each turn goes one position along it.
  const Sweep& across(int axis, int block_elements) {
    cut_into_groups(false);
    const int blocks =
        int(max(min(count_threads() / resident_threads, kMostTurns), 1) + block_elements - 1) /
        block_elements;
    return take_turns(axis, blocks * block_elements, blocks * block_elements, 1);
  }

 private:
  static int64_t ceiling(int64_t a, int64_t b) { return (a + b - 1) / b; }
  Axis& axis_at(int i) { return sweep_.work.axis[i]; }
  int chunk_of(int k) const { return chunk_bytes(length_, bytes_[k]); }

  int64_t count_threads() {
    int64_t count = 1;
    for (int i = 0; i < sweep_.work.axes; ++i) count *= axis_at(i).size;
    return count;
  }

  void cut_into_groups(bool may_lead) {
    uint64_t offsets = reinterpret_cast<uintptr_t>(sweep_.work.data[kOut]);
    for (int i = 0; i < sweep_.work.axes; ++i)
      offsets |= i == sweep_.group_axis ? 0 : axis_at(i).stride[kOut];
    const bool leads =
        may_lead && sweep_.group.stride[kOut] == bytes_[kOut] && offsets % chunk_of(kOut) != 0;
    sweep_.lead_bits = leads ? chunk_of(kOut) - 1 : 0;
    Axis& axis = axis_at(sweep_.group_axis);
    axis.size = ceiling(axis.size + sweep_.lead_bits / bytes_[kOut], length_);
    for (int64_t& stride : axis.stride) stride = times(stride, length_);
  }

  // Threads start `spacing` apart along the axis, and each turn goes `step` further.
  const Sweep& take_turns(int i, int turns, int64_t spacing, int64_t step) {
    Axis& axis = axis_at(i);
    sweep_.turn_axis = i, sweep_.most_turns = turns, sweep_.turn.size = axis.size;
    sweep_.turn_spacing = spacing, sweep_.turn_step = step;
    sweep_.index_step = i == sweep_.group_axis ? step * length_ : 0;
    axis.size = spacing == 1 ? min(step, axis.size) : ceiling(axis.size, spacing);
    for (int k = 0; k < kOperands; ++k) {
      sweep_.turn.stride[k] = times(axis.stride[k], step);
      axis.stride[k] = times(axis.stride[k], spacing);
      const bool may_chunk =
          sweep_.group.stride[k] == bytes_[k] && sweep_.turn.stride[k] % chunk_of(k) == 0;
      sweep_.misalignment[k] = may_chunk ? chunk_of(k) - 1 : ~uintptr_t{0};
    }
    sweep_.threads = count_threads();
    return sweep_;
  }

  // A step that is never taken may overflow, in a window of a huge draw.
  static int64_t times(int64_t stride, int64_t steps) { return int64_t(uint64_t(stride) * steps); }

  Sweep sweep_;
  const int length_;
  int bytes_[kOperands];
};

// A thread's present group of N elements.
template <int N>
class Cursor {
 public:
  int turns;
  Place place;  // of its first element

  TR_INLINE Cursor(const Sweep& sweep, uint64_t thread) : sweep_(sweep) {
    const Work& work = sweep.work;
    TR_UNROLL
    for (int k = 0; k < kOperands; ++k)
      at_[k] = is_in_memory(k) ? reinterpret_cast<uintptr_t>(work.data[k]) : 0;
    int64_t start = 0;
    TR_ROLLED
    for (int i = 0; thread != 0; ++i) {
      const uint64_t size = work.axis[i].size, outer = thread < size ? 0 : thread / size;
      const int64_t index = thread - outer * size;
      if (i == sweep.group_axis) index_ = index * N;
      if (i == sweep.turn_axis) start = index * sweep.turn_spacing;
      move(work.axis[i], index);
      thread = outer;
    }
    turns = int(min((sweep.turn.size - start - 1) / sweep.turn_step + 1, sweep.most_turns));

    const int lead = int(at_[kOut] & sweep.lead_bits) >> sweep.log_out_bytes;
    move(sweep.group, -lead), index_ -= lead;
    TR_UNROLL
    for (int k = 0; k < kOperands; ++k) aligned_[k] = (at_[k] & sweep.misalignment[k]) == 0;
    place = place_at(work, at_[kKey], at_[kPosition]);
  }

  TR_INLINE void next_turn() {
    move(sweep_.turn, 1);
    index_ += sweep_.index_step, place = place.after(sweep_.turn.stride[kPosition]);
  }

  TR_INLINE Span<N> span(int k) const {
    const bool chunked = aligned_[k] & (uint64_t(index_) < sweep_.whole_below);
    return {at_[k], sweep_.group.stride[k], sweep_.work.dtype[k], chunked,
            index_, sweep_.group.size};
  }

 private:
  TR_INLINE void move(const Axis& axis, int64_t steps) {
    TR_UNROLL
    for (int k = 0; k < kOperands; ++k) at_[k] += uint64_t(steps) * axis.stride[k];
  }

  const Sweep& sweep_;
  uint64_t at_[kOperands];  // an address, or else an offset among the keys or the positions
  bool aligned_[kOperands];
  int64_t index_ = 0;  // along the group's axis
};

}  // namespace torchrand::TR_TARGET
