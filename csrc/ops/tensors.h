// From the arguments of torchrand::_draw to a Request, for any device. Only libtorch's stable ABI
// is used, so that one build serves every supported torch.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <bit>

#include "ops/layout.h"

namespace torchrand {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

inline DType dtype_of(ScalarType type) {
  switch (type) {
    case ScalarType::Bool: return DType::kBool;
    case ScalarType::Byte: return DType::kUInt8;
    case ScalarType::Char: return DType::kInt8;
    case ScalarType::UInt16: return DType::kUInt16;
    case ScalarType::Short: return DType::kInt16;
    case ScalarType::UInt32: return DType::kUInt32;
    case ScalarType::Int: return DType::kInt32;
    case ScalarType::UInt64: return DType::kUInt64;
    case ScalarType::Long: return DType::kInt64;
    case ScalarType::Float8_e4m3fn: return DType::kFloat8E4M3;
    case ScalarType::Float8_e4m3fnuz: return DType::kFloat8E4M3Unsigned0;
    case ScalarType::Float8_e5m2: return DType::kFloat8E5M2;
    case ScalarType::Float8_e5m2fnuz: return DType::kFloat8E5M2Unsigned0;
    case ScalarType::Half: return DType::kFloat16;
    case ScalarType::BFloat16: return DType::kBFloat16;
    case ScalarType::Float: return DType::kFloat32;
    case ScalarType::Double: return DType::kFloat64;
    default: throw std::runtime_error("torchrand: unsupported dtype");
  }
}

inline View view_of(const Tensor& tensor, bool written = false) {
  void* data = written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  require(data || tensor.numel() == 0, "a tensor has no storage");
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  return {data,
          dtype_of(tensor.scalar_type()),
          {sizes.data(), sizes.size()},
          {strides.data(), strides.size()}};
}

inline bool same_device(const Tensor& a, const Tensor& b) {
  return a.is_cpu() ? b.is_cpu() : !b.is_cpu() && a.get_device_index() == b.get_device_index();
}

// A parameter. A CPU tensor with one value, of the kernel's own type, is passed as that number.
inline View param_of(const Tensor& tensor, DType type) {
  View view = view_of(tensor);
  if (!tensor.is_cpu() || tensor.numel() != 1 || view.dtype != type) return view;
  View number;
  std::memcpy(&number.bits, view.data, sizeof number.bits);
  return number;
}

// `tensors` are the sampler's inputs, and then its parameters unless those are `numbers`.
inline Request request_of(std::span<const Signature> samplers, const std::string& name,
                          const Tensor& out, const Tensor& key, const std::vector<Tensor>& tensors,
                          const std::vector<double>& numbers, Extents whole, Extents start) {
  Request request{};
  request.out = view_of(out, true);
  request.whole = whole, request.start = start;

  const Signature& signature = samplers[find_sampler(samplers, name, false)];
  require(int(tensors.size()) >= signature.inputs, "too few inputs");
  require(numbers.empty() || signature.param == DType::kFloat64, "integer parameters are tensors");
  std::vector<View> operands;
  for (const Tensor& tensor : tensors) {
    const bool is_input = int(operands.size()) < signature.inputs;
    operands.push_back(is_input ? view_of(tensor) : param_of(tensor, signature.param));
    require((!is_input && !operands.back().data) || same_device(out, tensor),
            "an input or parameter is not on the result's device");
  }
  for (const double number : numbers)
    operands.emplace_back().bits = std::bit_cast<uint64_t>(number);
  set_operands(request, samplers, name, operands);

  View& keys = request.key = view_of(key);
  require((keys.dtype == DType::kInt64 || keys.dtype == DType::kUInt64) && !keys.sizes.empty() &&
              keys.sizes.back() == 2,
          "a key is an int64 tensor whose last dimension is 2");
  if (key.is_cpu()) hold_single_key(request);
  require(!keys.data || same_device(out, key), "the keys are not on the result's device");
  if (signature.races) {
    require(out.is_contiguous(), "malformed race");
    make_race(request);
  }
  return request;
}

}  // namespace torchrand
