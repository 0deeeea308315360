// The kernel of the samplers that are bound by memory. It takes any strides, windows and rows of
// keys, uses every word of every block, and moves 128 bits at a time wherever a tensor allows it.
#pragma once

#include "cuda/sweep.h"

namespace torchrand::TR_TARGET {

enum class Form {
  kAlong,    // the stream runs or repeats along a group
  kVarying,  // the same, with parameters that are tensors
  kAcross,   // it runs along the turns, as in a transposed tensor: each element has its own blocks
};

// The dtypes that the kernel writes in groups of N. A group is as short as fills a chunk, so that
// a warp's store covers whole sectors of memory.
template <class S, int N, Form F>
constexpr DTypes kStorable = [] {
  using T = typename S::Value;
  const bool narrows = kIsFloat<T> || (S::kFlips && S::kInputs == 2);
  DTypes all = N == 4 ? dtypes(kDTypeOf<T>) : 0;
  if (N == 4 && narrows) all |= dtypes(DType::kFloat32);
  if (N == 4 && std::is_integral_v<T>) all |= dtypes(DType::kInt32, DType::kUInt32);
  if (N == 8 && narrows) all |= kHalves;
  if (N == 16 && F != Form::kAcross && S::kFlips && kIsFloat<T>) {
    if (S::kInputs == 0) all |= dtypes(DType::kBool, DType::kUInt8);
    if (S::kParams == 0) all |= kFloat8s;
  }
  return all;
}();

// The type in which the kernel holds parameters that vary. Float gives the same bits if the sampler
// rounds them to it anyway, or if its only parameter is a tensor of floats. The compiler then
// leaves out the conversions to double and back, which most GPUs do at 1/64 of their speed.
template <class S>
using VectorParam =
    std::conditional_t<kIsFloat<typename S::Value> && (S::kRoundsParams || S::kParams == 1), float,
                       typename S::Param>;

// One element's operands. With constant parameters, the kernel is given a sampler, and otherwise a
// Format.
template <class S>
struct Operands {
  typename S::Value inputs[S::kInputs + 1];
  VectorParam<S> params[S::kParams + 1];
};

template <class S>
TR_INLINE auto draw_speculatively(const S& sampler, const Operands<S>& own,
                                  SpeculativeColumn<S>& column) {
  return sample(sampler, column, own.inputs);
}

template <class S>
TR_INLINE auto draw_speculatively(const Format& format, const Operands<S>& own,
                                  SpeculativeColumn<S>& column) {
  column.is_spoilt = !is_valid<S>(format, own.params);
  if (column.is_spoilt) return typename S::Value{};
  return sample(construct<S>(format, own.params), column, own.inputs);
}

template <class S>
TR_OUTLINE auto draw_again(const S& sampler, Operands<S> own, Column<S> column) {
  return sample(sampler, column, own.inputs);
}

template <class S>
TR_OUTLINE auto draw_again(const Format& format, Operands<S> own, Column<S> column) {
  using T = typename S::Value;
  if (is_valid<S>(format, own.params))
    return sample(construct<S>(format, own.params), column, own.inputs);
  if (format.epsilon == 0) refuse_element();
  if constexpr (std::is_integral_v<T>) return T{};
  else return T(NAN);
}

template <class S, int N, Form F>
struct VectorDraw {
  using T = typename S::Value;
  using Param = VectorParam<S>;
  using Sampling = std::conditional_t<F == Form::kVarying, Format, S>;

  // Draws the cursor's group, whose element i has the column column_of(i).
  template <class ColumnOf>
  TR_INLINE static void draw(const Work& work, const Sampling& sampling, const Cursor<N>& cursor,
                             ColumnOf column_of) {
    T inputs[kMaxInputs][N], values[N];
    Param params[kMaxParams][N];
    TR_UNROLL
    for (int k = 0; k != S::kInputs; ++k) cursor.span(kInput + k).load(inputs[k]);
    TR_UNROLL
    for (int k = 0; k != (F == Form::kVarying ? S::kParams : 0); ++k) {
      TR_UNROLL
      for (int i = 0; i < N; ++i)
        params[k][i] = reinterpret<Param>(Unsigned<Param>(work.constant[k]));
      if (work.data[kParam + k]) cursor.span(kParam + k).load(params[k]);
    }

    const auto columns = column_of();  // while the loads are under way
    const auto operands_of = [&](int i) {
      Operands<S> own = {};
      TR_UNROLL
      for (int k = 0; k != S::kInputs; ++k) own.inputs[k] = inputs[k][i];
      TR_UNROLL
      for (int k = 0; k != (F == Form::kVarying ? S::kParams : 0); ++k)
        own.params[k] = params[k][i];
      return own;
    };
    const auto draw_hastily = [&](int i, T& value) {
      SpeculativeColumn<S> column{columns(i)};
      value = draw_speculatively(sampling, operands_of(i), column);
      return !column.is_spoilt;
    };

    bool are_right = true;
    TR_UNROLL
    for (int i = 0; i < N; ++i) are_right &= draw_hastily(i, values[i]);
    const Span<N> out = cursor.span(kOut);
    if (TR_RARELY(!are_right)) {
      TR_UNROLL
      for (int i = 0; i < N; ++i) {
        T unused;
        if (!draw_hastily(i, unused) && out.has(i))
          values[i] = draw_again(sampling, operands_of(i), columns(i));
      }
    }
    out.template store<kStorable<S, N, F>>(values);
  }
};

// The simplest kernels leave room for the most threads, whose loads hide each other's wait.
template <class S, int N, Form F>
constexpr int kBlocksAtOnce =
    F == Form::kAlong && N < 16 && kIsFloat<typename S::Value> && sizeof(S) <= 48 ? 3 : 1;

template <class S, int N, Form F>
TR_KERNEL((kBlocksAtOnce<S, N, F>)) void vector_kernel(
    TR_BY_VALUE Sweep sweep, TR_BY_VALUE typename VectorDraw<S, N, F>::Sampling sampling) {
  const int64_t thread = block_index() * kThreads + thread_index();
  if (thread >= sweep.threads) return;
  Cursor<N> cursor(sweep, thread);
  const int64_t step = sweep.group.stride[kPosition];

  if constexpr (F == Form::kAcross) {
    Columns<S> columns[N] = {};
    TR_ROLLED
    for (int turn = 0; turn < cursor.turns; ++turn, cursor.next_turn()) {
      VectorDraw<S, N, F>::draw(sweep.work, sampling, cursor, [&] {
        const auto place = [&](int i) { return cursor.place.after(uint64_t(step) * i); };
        if (turn % kBlockElements<S> == 0) {
          TR_UNROLL
          for (int i = 0; i < N; ++i) columns[i].set(place(i));
        }
        return [&, place](int i) { return columns[i].column(turn, place(i)); };
      });
    }
  } else {
    const bool aligned = step && GroupColumns<S, N>::is_aligned(cursor.place);
    // Only a fill with one block for each turn has few enough other things to do, and to keep.
    constexpr bool kHoldsKeys = N == 4 && S::kInputs == 0 && F == Form::kAlong;
    const RoundKeys keys = kHoldsKeys ? RoundKeys::held(cursor.place.seed) : cursor.place.seed;
    GroupColumns<S, N> columns;
    TR_ROLLED
    for (int left = cursor.turns; left > 0; --left, cursor.next_turn()) {
      VectorDraw<S, N, F>::draw(sweep.work, sampling, cursor, [&] {
        columns.set(keys, cursor.place, int(step), aligned);
        return [&](int i) { return columns.column(i, cursor.place.after(step * i)); };
      });
    }
  }
}

}  // namespace torchrand::TR_TARGET
