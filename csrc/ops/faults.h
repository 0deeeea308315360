// Finds the first requirement of a sampler that some numbers break: see core/constraints.h.
#pragma once

#include "ops/call.h"
// The target comes first.
#include "distributions/all.h"

namespace torchrand::portable {

struct Fault {
  Format format;
  int parameter = -1;  // which stays so if the numbers are valid
  const char* needs = nullptr;

  bool operator()(int which, const char* words, bool holds) {
    if (!holds && parameter < 0) parameter = which, needs = words;
    return holds;
  }
};

struct FaultFinder {
  // `bits` are those of the sampler's Param type.
  Fault (*find)(DType result, const uint64_t* bits);

  template <class S>
  static constexpr FaultFinder of() {
    return {[](DType result, const uint64_t* bits) {
      const FloatMode mode;
      typename S::Param params[kMaxParams] = {};
      for (int i = 0; i != S::kParams; ++i) params[i] = reinterpret<typename S::Param>(bits[i]);
      Fault fault{format_of(result)};
      check_params<S>(fault, params, std::make_index_sequence<S::kParams>{});
      return fault;
    }};
  }
};

}  // namespace torchrand::portable
