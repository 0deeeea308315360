// An elementwise draw, on any device. Like each kind of draw, it has three steps: `check` may only
// read, `positions` says how far a generator must then advance, and `run` writes the result.
#pragma once

#include "ops/call.h"
#include "ops/cpu.h"
#include "ops/gpu.h"

namespace torchrand {

class Elementwise {
 public:
  Elementwise(Call& call, int sampler, const Gpu* gpu, Stream stream)
      : call_(call), gpu_(gpu), stream_(stream) {
    request_.sampler = sampler;
  }

  bool check() {
    const Signature& signature = cpu::target().signatures[request_.sampler];
    request_.out = call_.out, request_.packs = signature.packs;
    for (int i = 0; i < signature.inputs; ++i) request_.inputs[i] = call_.inputs[i];
    if (signature.takes_argmax) {
      if (!is_contiguous(call_.out) || call_.mask || call_.whole) return false;
      make_argmax(request_);
    }
    const Extents shape = request_.out.sizes;
    if (signature.inputs && !std::ranges::equal(call_.inputs[0].sizes, shape)) return false;
    for (int i = 0; i < signature.inputs; ++i) {
      if (call_.inputs[i].device != call_.out.device) return false;
      if (!broadcasts_to(call_.inputs[i].sizes, shape)) return false;
    }

    bool varying = false;
    for (int i = 0; i < signature.params; ++i) {
      const Argument& param = call_.params[i];
      if (param.data && param.device != call_.out.device) return false;
      if (!broadcasts_to(param.sizes, shape)) return false;
      request_.params[i] = param;
      varying |= param.data || count_of(param.sizes) == 0;
    }
    if (!set_geometry(shape)) return false;
    if (signature.filters) {
      if (!is_contiguous(call_.out) || std::ranges::any_of(call_.params, varies_along_rows)) {
        return false;
      }
      make_filter(request_);
    }
    if (!is_empty()) work_ = describe(request_);
    // The CPU's driver writes one segment for each tile.
    if (signature.takes_argmax && call_.out.device == kCpu &&
        request_.segments != (shape.back() + kTile - 1) / kTile) {
      return false;
    }
    if (!varying && !is_empty()) return cpu::are_constants_valid(work_);
    if (!varying || (call_.out.device == kCpu && !is_empty()))
      return cpu::first_invalid(request_) < 0;
    // Looking at values on a GPU would cost a synchronisation, so its kernels mark bad ones.
    // An empty result uses none, however many its parameters broadcast to.
    return !call_.checks_each_number || is_valid_with(1, signature) || is_valid_with(0, signature);
  }

  int64_t positions() const { return positions_; }

  // How many elements `check` and `run` look at.
  int64_t cost() const { return count_of(call_.inputs[0].sizes) + count_of(call_.out.sizes); }

  void run(const Keys& keys) {
    if (is_empty() || !call_.launches) return;
    work_.key = keys.single;
    work_.data[kKey] = keys.view.data;
    work_.key_gap = keys.view.data ? keys.view.strides.back() : 0;
    if (call_.out.device == kCpu) cpu::draw(work_);
    else gpu_->launch(work_, stream_);
  }

 private:
  bool is_empty() const { return count_of(request_.out.sizes) == 0; }

  static bool varies_along_rows(const View& view) {
    return !view.sizes.empty() && view.sizes.back() != 1;
  }

  // Whether the parameters are valid with this value in place of each tensor. If so, each of the
  // numbers among them is valid by itself.
  bool is_valid_with(int value, const Signature& signature) const {
    Request trial = request_;
    int numbers = signature.params;
    for (View& param : trial.params) {
      if (!param.data) continue;
      param = {}, --numbers;
      param.bits =
          signature.param == DType::kInt64 ? value : portable::reinterpret<uint64_t>(double(value));
    }
    return numbers == 0 || cpu::first_invalid(trial) < 0;
  }

  // Checks the window, the mask and the keys' batch against the result's shape.
  bool set_geometry(Extents shape) {
    Extents whole = shape;
    if (call_.whole) {
      whole = request_.whole = *call_.whole, request_.start = *call_.start;
      if (whole.size() != shape.size() || request_.start.size() != shape.size()) return false;
      for (size_t i = 0; i < shape.size(); ++i) {
        if (request_.start[i] > whole[i] - shape[i]) return false;
      }
    }
    call_.keys.give_to(request_);
    const Extents batch = call_.keys.batch();
    if (!call_.mask) return starts_with(shape, batch) && count_positions(whole, batch.size());

    std::vector<int64_t>& mask = *call_.mask;
    if (!broadcasts_to(mask, whole) || batch.size() > mask.size()) return false;
    const size_t missing = shape.size() - mask.size();
    for (size_t i = 0; i < batch.size(); ++i) {
      const int64_t size = shape[missing + i];
      if (batch[i] != (mask[i] == 1 && size > 0 ? 1 : size)) return false;
    }
    // The mask gets its leading 1s. The keys' batch gets them too, and so stays aligned with it.
    mask.insert(mask.begin(), missing, 1);
    request_.whole = mask;
    if (!batch.empty()) {
      key_sizes_.assign(missing, 1), key_strides_.assign(missing, 0);
      key_sizes_.insert(key_sizes_.end(), request_.key.sizes.begin(), request_.key.sizes.end());
      key_strides_.insert(key_strides_.end(), request_.key.strides.begin(),
                          request_.key.strides.end());
      request_.key.sizes = key_sizes_, request_.key.strides = key_strides_;
    }
    return count_positions(mask, batch.empty() ? 0 : missing + batch.size());
  }

  // Those of one key, which serves all but the first `batch` dimensions.
  bool count_positions(Extents whole, size_t batch) {
    const Extents shape = whole.subspan(batch);
    positions_ = std::ranges::count(shape, 0) == 0;
    for (const int64_t size : shape) {
      if (__builtin_mul_overflow(positions_, size, &positions_)) return false;
    }
    return positions_ <= INT64_MAX - 7;
  }

  Call& call_;
  const Gpu* gpu_;
  Stream stream_;
  Request request_{};
  Work work_;
  int64_t positions_ = 0;
  std::vector<int64_t> key_sizes_, key_strides_;
};

}  // namespace torchrand
