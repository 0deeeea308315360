// The kernel that takes one element at a time: of a sampler that is bound by its arithmetic, of a
// rare dtype, or with a key of its own.
#pragma once

#include "core/storage.h"
#include "cuda/group.h"
#include "cuda/words.h"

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
      column.retry();
    }
  } else {
    return sample(sampler, column, inputs);
  }
}

template <class S>
TR_KERNEL(1) void general_kernel(TR_BY_VALUE Work work, TR_BY_VALUE Samplings<S> samplings,
                                 Groups groups) {
  const int64_t group = block_index() * kThreads + thread_index();
  if (group >= groups.count) return;
  auto location = Location::of<kBlockElements<S>>(work, groups.axis, group);
  const Axis& axis = work.axis[groups.axis];
  Columns<S> columns = {};
  if (runs_along(axis)) columns.set(location.place(work));
  TR_ROLLED
  for (int i = 0; i < location.size; ++i, location.move(axis, 1)) {
    const Place at = location.place(work);
    if (!runs_along(axis)) columns.set_shifted(at, true);
    const bool valid = samplings.with_sampler(work, location, [&](const S& sampler) {
      store_element(work, location, draw_element(work, location, sampler, columns.column(i, at)));
    });
    if (valid) continue;
    if (samplings.format.epsilon == 0) refuse_element();
    else store_element(work, location, NAN);
  }
}

}  // namespace torchrand::TR_TARGET
