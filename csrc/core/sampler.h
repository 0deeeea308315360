// What a driver expects of a sampler. Besides the members below, which it may hide, a sampler has:
//
//   kName                          what Python calls it
//   a constructor (format, params) which precomputes; it only sees valid parameters
//   sample(column, inputs)         an element's value; an Attempt if it may reject
//   finish(value), if it likes     the rest of a long computation, using no parameter. A CPU gives
//                                  it a pass of its own, in which more elements overlap
#pragma once

#include <utility>

#include "core/constraints.h"
#include "core/unit.h"

namespace torchrand::TR_TARGET {

template <class T, int Params, int Inputs = 0>
struct Sampler {
  using Value = T;  // of the result and the inputs
  using Param = double;
  static constexpr int kParams = Params, kInputs = Inputs;
  static constexpr bool kRejects = false;
  static constexpr bool kTakesArgmax = false;  // if so, only each row's best value is kept
  static constexpr bool kPacks = false;    // if so, the values, 0 or 1, are stored as bits of words
  static constexpr bool kFilters = false;  // if so, it takes whole rows: see distributions/filter.h
  // Whether a CPU should speculate: see cpu/speculative.h. All its members must be lanes.
  static constexpr bool kSpeculative = false;

  static constexpr bool kRoundsParams = false;  // if so, it uses each only as a Value
  // What a driver computes ahead. A GPU thread shares it between its elements.
  static constexpr int kWords = kUnitWords<T>;
  static constexpr bool kFlips = false;

  // Whether it can serve these parameters: see core/constraints.h.
  TR_INLINE static Mask<double> valid(auto&) { return Mask<double>(true); }
};

// A sampler that flips a coin and needs no word.
template <class T, int Params, int Inputs = 0>
struct CoinSampler : Sampler<T, Params, Inputs> {
  static constexpr int kWords = 0;
  static constexpr bool kFlips = true;
};

// A rejected value lies in the support too.
template <class T>
struct Attempt {
  Lanes<T> value;
  Mask<T> accepted;
};

// The calls that drivers make, with the parameters and inputs in arrays.

template <class S, size_t... I>
TR_INLINE auto check_params(auto& check, const auto* params, std::index_sequence<I...>) {
  return S::valid(check, params[I]...);
}
template <class S>
TR_INLINE Mask<double> is_valid(const Format& format, const auto* params) {
  const TestOnly check{format};
  return check_params<S>(check, params, std::make_index_sequence<S::kParams>{});
}

template <class S, size_t... I>
TR_INLINE S construct(const Format& format, const auto* params, std::index_sequence<I...>) {
  return S(format, params[I]...);
}
template <class S>
TR_INLINE S construct(const Format& format, const auto* params) {
  return construct<S>(format, params, std::make_index_sequence<S::kParams>{});
}

template <class S>
concept Finishing = requires { &S::finish; };

template <class S, class Column>
TR_INLINE auto unfinished(const S& sampler, Column& column,
                          const Lanes<typename S::Value>* inputs) {
  if constexpr (S::kInputs == 0) return sampler.sample(column);
  else if constexpr (S::kInputs == 1) return sampler.sample(column, inputs[0]);
  else return sampler.sample(column, inputs[0], inputs[1]);
}

template <class S, class Column>
TR_INLINE auto sample(const S& sampler, Column& column, const Lanes<typename S::Value>* inputs) {
  if constexpr (Finishing<S>) return sampler.finish(unfinished(sampler, column, inputs));
  else return unfinished(sampler, column, inputs);
}

template <class T>
constexpr DType kDTypeOf = kIsFloat<T>                 ? DType::kFloat32
                           : std::is_same_v<T, double> ? DType::kFloat64
                           : sizeof(T) == 4            ? DType::kInt32
                                                       : DType::kInt64;

template <class... S>
struct SamplerList {
  static constexpr int kCount = sizeof...(S);
  static constexpr Signature kSignatures[kCount] = {
      {S::kName, S::kInputs, S::kParams, kDTypeOf<typename S::Value>, kDTypeOf<typename S::Param>,
       S::kTakesArgmax, S::kPacks, S::kFilters}...};

  // The array of Entry::of<S>() for every sampler.
  template <class Entry>
  static constexpr Entry kTable[kCount] = {Entry::template of<S>()...};
};

}  // namespace torchrand::TR_TARGET
