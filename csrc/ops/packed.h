// From the bytes that torchrand/_plan.py packs to a Request. They are int64 words, but for the
// name.
//
//   description  whole; start; the number of inputs and parameters; the layouts of the output, the
//                key, the inputs and the parameters; the sampler's name
//   a list       its length, and its items
//   a layout     -1 for a number; or a DType, the number of dimensions, the sizes and the strides
//   values       a mask for a single key; then for each layout, the address or the number
#pragma once

#include "ops/layout.h"

namespace torchrand {

class Unpacker {
 public:
  Unpacker(const int64_t* description, const uint64_t* values)
      : description_(description), values_(values) {}

  // A single key is masked where it lies, since backward will read it again.
  Request request(std::span<const Signature> samplers) {
    Request request{};
    request.whole = items(*description_++), request.start = items(*description_++);
    const int64_t count = *description_++;
    const uint64_t key_mask = *values_++;
    request.out = view(), request.key = view();
    if (auto* halves = static_cast<uint64_t*>(request.key.data); halves && ~key_mask) {
      halves[0] &= key_mask, halves[1] &= key_mask;
    }
    View operands[kMaxInputs + kMaxParams];
    for (int64_t i = 0; i < count; ++i) operands[i] = view();
    const std::string_view name = reinterpret_cast<const char*>(description_);
    set_operands(request, samplers, name, {operands, size_t(count)});
    hold_single_key(request);
    return request;
  }

 private:
  Extents items(int64_t count) {
    description_ += count;
    return {description_ - count, size_t(count)};
  }

  View view() {
    View view;
    const int64_t dtype = *description_++;
    if (dtype < 0) return view.bits = *values_++, view;
    const int64_t dims = *description_++;
    view.data = reinterpret_cast<void*>(*values_++), view.dtype = DType(dtype);
    view.sizes = items(dims), view.strides = items(dims);
    return view;
  }

  const int64_t* description_;
  const uint64_t* values_;
};

}  // namespace torchrand
