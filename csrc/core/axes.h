// How the axes of a Work move through the stream.
#pragma once

#include "core/scalar.h"
#include "core/work.h"

namespace torchrand::TR_TARGET {

// Whether a step along the axis moves one position in the same stream; or stays at the same one.
TR_INLINE bool runs_along(const Axis& axis) {
  return axis.stride[kPosition] == 1 && axis.stride[kKey] == 0;
}
TR_INLINE bool repeats_along(const Axis& axis) {
  return axis.size == 1 || (axis.stride[kPosition] == 0 && axis.stride[kKey] == 0);
}

struct Place {
  uint64_t seed, position;

  TR_INLINE Place after(uint64_t positions) const { return {seed, position + positions}; }
};

// From an element's offsets in the operands kKey and kPosition.
TR_INLINE Place place_at(const Work& work, int64_t key_at, int64_t position_at) {
  Key key = work.key;
  if (const auto* keys = static_cast<const uint64_t*>(work.data[kKey])) {
    key = {keys[key_at], keys[key_at + work.key_gap]};
  }
  return {key.seed, key.offset + work.start + uint64_t(position_at)};
}

}  // namespace torchrand::TR_TARGET
