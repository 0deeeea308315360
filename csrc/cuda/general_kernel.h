// The kernel for everything: any dtypes, strides, keys and tensor parameters, and rejection.
#pragma once

#include "core/storage.h"
#include "cuda/group.h"

namespace torchrand::TR_TARGET {

template <class T>
TR_OUTLINE T load_any(const void* data, DType dtype, int64_t at) {
  T value{};
  with_storage(
      dtype, [&](auto stored) { value = cast<T>(static_cast<const decltype(stored)*>(data)[at]); });
  return value;
}

template <class T>
TR_OUTLINE void store_any(void* data, DType dtype, int64_t at, T value) {
  with_storage(dtype, [&](auto stored) {
    static_cast<decltype(stored)*>(data)[at] = cast<decltype(stored)>(value);
  });
}

template <class T>
TR_INLINE T load_element(const Work& work, int operand, const Location& location) {
  const int64_t at = location.at[operand];
  if (work.dtype[operand] != DType::kFloat32)
    return load_any<T>(work.data[operand], work.dtype[operand], at);
  return cast<T>(static_cast<const float*>(work.data[operand])[at]);
}

template <class T>
TR_INLINE void store_element(const Work& work, const Location& location, T value) {
  const int64_t at = location.at[kOut];
  if (work.dtype[kOut] != DType::kFloat32) store_any(work.data[kOut], work.dtype[kOut], at, value);
  else static_cast<float*>(work.data[kOut])[at] = cast<float>(value);
}

// A sampler for each element if its parameters vary, and otherwise the one made on the host.
template <class S>
struct Samplings {
  Format format;
  bool varying;
  union {
    char none;
    S constant;
  };

  // Calls use(sampler), unless the parameters are invalid.
  template <class Use>
  TR_INLINE bool with_sampler(const Work& work, const Location& location, Use use) const {
    using Param = typename S::Param;
    Param params[kMaxParams] = {};
    if (varying) {
      TR_UNROLL
      for (int i = 0; i != S::kParams; ++i) {
        params[i] = work.data[kParam + i] ? load_element<Param>(work, kParam + i, location)
                                          : reinterpret<Param>(work.constant[i]);
      }
      if (!is_valid<S>(format, params)) return false;
    }
    use(varying ? construct<S>(format, params) : constant);
    return true;
  }
};

template <class S>
TR_INLINE auto draw_element(const Work& work, const Location& location, const S& sampler,
                            Column<S> column) {
  typename S::Value inputs[kMaxInputs] = {};
  TR_UNROLL
  for (int k = 0; k != S::kInputs; ++k)
    inputs[k] = load_element<typename S::Value>(work, kInput + k, location);
  if constexpr (S::kRejects) {
    for (int attempt = 1;; ++attempt) {
      const auto result = sample(sampler, column, inputs);
      if (result.accepted || attempt == kMaxAttempts) return result.value;
      column = Column<S>::alone(column.at, attempt);
    }
  } else {
    return sample(sampler, column, inputs);
  }
}

// Calls visit(location, column) for each element of a group.
template <class S, class Visit>
TR_INLINE void for_each_element(const Work& work, int axis, Location location, Visit visit) {
  Columns<S, kBlockElements<S>> columns;
  const bool shared = runs_along(work.axis[axis]) && columns.is_aligned(location.place(work));
  if (shared) columns.share_blocks(location.place(work));
  TR_ROLLED
  for (int i = 0; i < location.size; ++i, location.move(work.axis[axis], 1)) {
    const Place at = location.place(work);
    const auto column = shared ? columns.column(0, at) : Column<S>::alone(at);
    columns.shift(column);
    visit(location, column);
  }
}

template <class S>
TR_LARGE_KERNEL void general_kernel(TR_BY_VALUE Work work, TR_BY_VALUE Samplings<S> samplings,
                                    Groups groups) {
  const int64_t group = block_index() * kThreads + thread_index();
  if (group >= groups.count) return;
  const auto first = Location::of<kBlockElements<S>>(work, groups.axis, group);
  for_each_element<S>(work, groups.axis, first, [&](const Location& location, Column<S> column) {
    const bool valid = samplings.with_sampler(work, location, [&](const S& sampler) {
      store_element(work, location, draw_element(work, location, sampler, column));
    });
    if (valid) return;
    if (samplings.format.epsilon == 0) refuse_element();
    else store_element(work, location, NAN);
  });
}

}  // namespace torchrand::TR_TARGET
