// What a driver expects of an update, which changes a list of tensors in place. For each element
// it reads kReads values, adds any random terms to the first, takes a step, and rounds and writes
// the values that the update names. Besides the members below, which it may hide, an update has:
//
//   a constructor (shared, own)   from the list's numbers and the tensor's
//   Term                          if it has terms: a sampler with one input, made from a scale
//   Rounding                      a sampler that rounds its input stochastically to a format
//   rounding_key(value)           the stream that rounds one of the values
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

template <class T, int Reads>
struct Update {
  using Value = T;
  static constexpr int kReads = Reads;  // from the operands kInput onwards

  // Value 0 goes to kOut, and any other back to where it was read from.
  TR_INLINE static constexpr bool writes(int value) { return value == 0; }
  TR_INLINE void step(Lanes<T> (&)[Reads]) const {}
};

template <class U>
concept HasTerms = requires { typename U::Term; };

TR_INLINE constexpr int written_operand(int value) { return value == 0 ? kOut : kInput + value; }

// Only half precision is rounded, since every other dtype is computed in its own precision.
TR_INLINE bool rounds_randomly(const ListNumbers& shared, DType dtype) {
  return shared.is_stochastic && (dtype == DType::kFloat16 || dtype == DType::kBFloat16);
}

}  // namespace torchrand::TR_TARGET
