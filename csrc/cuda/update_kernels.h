// The kernels of an update. One launch takes dozens of contiguous tensors, whose addresses travel
// in its arguments, as in torch's foreach operators. Any other tensor has a launch of its own.
#pragma once

#include "core/update.h"
#include "cuda/group.h"
#include "cuda/vector_kernel.h"

namespace torchrand::TR_TARGET {

constexpr int kUpdateGroup = 8;  // elements, which fill a chunk of half precision
constexpr int kUpdateTurns = 4;  // of each thread, which share its search for its tensor
constexpr int kUpdateBlock = kThreads * kUpdateGroup * kUpdateTurns;

// Applies a sampler with one input to a group of consecutive positions.
template <class S, class T>
TR_INLINE void apply(const S& sampler, Key key, uint64_t position, T (&x)[kUpdateGroup]) {
  const Place first{key.seed, key.offset + position};
  GroupColumns<S, kUpdateGroup> columns;
  columns.set(first.seed, first, 1, columns.is_aligned(first));
  const auto draw_hastily = [&](int i, T& value) {
    SpeculativeColumn<S> column{columns.column(i, first.after(i))};
    value = sampler.sample(column, x[i]);
    return !column.is_spoilt;
  };
  T values[kUpdateGroup];
  bool are_right = true;
  TR_UNROLL
  for (int i = 0; i < kUpdateGroup; ++i) are_right &= draw_hastily(i, values[i]);
  if (TR_RARELY(!are_right)) {
    TR_UNROLL
    for (int i = 0; i < kUpdateGroup; ++i) {
      if (T unused; !draw_hastily(i, unused))
        values[i] = draw_again(sampler, Operands<S>{{x[i]}, {}}, columns.column(i, first.after(i)));
    }
  }
  TR_UNROLL
  for (int i = 0; i < kUpdateGroup; ++i) x[i] = values[i];
}

// Updates the group at this position, which lies at span_of(operand).
template <class U, class SpanOf>
TR_INLINE void update_group(const U& update, const ListNumbers& shared, const TensorNumbers& own,
                            uint64_t position, SpanOf span_of) {
  using T = typename U::Value;
  T x[U::kReads][kUpdateGroup];
  TR_UNROLL
  for (int k = 0; k < U::kReads; ++k) span_of(kInput + k).load(x[k]);
  if constexpr (HasTerms<U>) {
    TR_ROLLED
    for (int64_t i = 0; i < shared.terms; ++i)
      apply(typename U::Term(shared.scales[i]), own.term_keys[i], position, x[0]);
  }
  TR_UNROLL
  for (int i = 0; i < kUpdateGroup; ++i) {
    T element[U::kReads];
    TR_UNROLL
    for (int k = 0; k < U::kReads; ++k) element[k] = x[k][i];
    update.step(element);
    TR_UNROLL
    for (int k = 0; k < U::kReads; ++k) x[k][i] = element[k];
  }
  TR_UNROLL
  for (int k = 0; k < U::kReads; ++k) {
    if (!U::writes(k)) continue;
    const Span<kUpdateGroup> out = span_of(written_operand(k));
    if constexpr (kIsFloat<T>) {
      if (rounds_randomly(shared, out.dtype)) {
        const Format format =
            out.dtype == DType::kFloat16 ? format_of(DType::kFloat16) : format_of(DType::kBFloat16);
        apply(typename U::Rounding(format), update.rounding_key(k), position, x[k]);
      }
    }
    out.template store<kIsFloat<T> ? kLoadable<T> : dtypes(DType::kFloat64)>(x[k]);
  }
}

TR_INLINE int floating_size(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

struct DenseTensor {
  static constexpr int kSlots = 1 + kMaxReads;  // kOut, and then kInput onwards
  uintptr_t address[kSlots];
  int64_t size;
  uint64_t start;
  TensorNumbers own;
  DType dtype[kSlots];
  bool is_aligned;

  TR_INLINE static constexpr int slot_of(int operand) { return operand ? operand - kInput + 1 : 0; }
};

struct DenseList {
  static constexpr int kMost = 36;  // which fit in the 4 KB that any GPU allows for arguments
  ListNumbers shared;
  int count;
  int32_t first_block[kMost];
  DenseTensor tensors[kMost];
};
static_assert(sizeof(DenseList) <= 4096);

template <class U>
TR_KERNEL(1) void list_kernel(TR_BY_VALUE DenseList list) {
  int found = 0;
  for (int end = list.count; end - found > 1;) {
    const int middle = (found + end) / 2;
    (list.first_block[middle] <= block_index() ? found : end) = middle;
  }
  const DenseTensor& tensor = list.tensors[found];
  const U update(list.shared, tensor.own);
  int64_t at = (block_index() - list.first_block[found]) * kUpdateBlock;
  const int64_t end = min(at + kUpdateBlock, tensor.size);
  TR_ROLLED
  for (at += thread_index() * kUpdateGroup; at < end; at += kThreads * kUpdateGroup) {
    const bool chunked = tensor.is_aligned && at + kUpdateGroup <= end;
    update_group(update, list.shared, tensor.own, tensor.start + at, [&](int operand) {
      const int slot = DenseTensor::slot_of(operand), bytes = floating_size(tensor.dtype[slot]);
      return Span<kUpdateGroup>{
          tensor.address[slot] + at * bytes, bytes, tensor.dtype[slot], chunked, at, end};
    });
  }
}

// A group lies along the stream, and neighbouring threads take groups that adjoin in memory.
template <class U>
TR_KERNEL(1) void strided_kernel(TR_BY_VALUE ListNumbers shared, TR_BY_VALUE TensorUpdate tensor,
                                 Groups groups) {
  const int64_t group = block_index() * kThreads + thread_index();
  if (group >= groups.count) return;
  const Work& work = tensor.work;
  const auto location = Location::of<kUpdateGroup>(work, groups.axis, group);
  const uint64_t position = work.start + location.at[kPosition];
  update_group(U(shared, tensor.own), shared, tensor.own, position, [&](int operand) {
    const int bytes = floating_size(work.dtype[operand]);
    const uintptr_t address = uintptr_t(work.data[operand]) + location.at[operand] * bytes;
    const int64_t stride = work.axis[groups.axis].stride[operand] * bytes;
    const bool chunked = stride == bytes && location.size == kUpdateGroup && address % 16 == 0;
    return Span<kUpdateGroup>{address, stride, work.dtype[operand], chunked, 0, location.size};
  });
}

}  // namespace torchrand::TR_TARGET
