// Classes chosen by their logits or weights, on the CPU. The input is (*rows, classes), and the
// result (*rows, samples), or (*rows,) for one sample. Logits have a temperature as their
// parameter.
#pragma once

#include <numeric>

#include "ops/inverse_cdf.h"

namespace torchrand {

class ChoiceDraw {
 public:
  enum Mode { kLogits, kWeights, kWeightsWithoutReplacement };

  ChoiceDraw(const Call& call, Mode mode) : call_(call), input_(call.inputs[0]), mode_(mode) {}

  bool check() {
    const Extents shape = call_.out.sizes;
    if (input_.sizes.empty() || input_.sizes.back() == 0) return false;
    rows_ = rows_of(input_), classes_ = input_.sizes.back();
    if (classes_ > int64_t{1} << 36) return false;  // as in torchrand/_arguments/limits.py
    if (!starts_with(shape, rows_) || shape.size() > rows_.size() + 1) return false;
    if (!starts_with(rows_, call_.keys.batch())) return false;
    samples_ = shape.size() > rows_.size() ? shape.back() : 1;
    const int64_t needed = mode_ == kWeightsWithoutReplacement ? std::max(samples_, int64_t{1}) : 1;
    if (needed > classes_ || (mode_ == kLogits && !are_temperatures_valid())) return false;
    if (count_of(rows_) == 0) return true;

    if (samples_ == 1) {
      scores_ = {rows_, {(classes_ + kTile - 1) / kTile, 2}};
    } else if (mode_ == kWeightsWithoutReplacement) {
      piece_.assign(input_.sizes.begin(), input_.sizes.end());
      if (!rows_
               .empty()) {  // a few of the leading rows at a time, so that their scores stay cached
        const int64_t slice = count_of(input_.sizes.subspan(1));
        piece_[0] = std::min(piece_[0], std::max(kScoresAtOnce / slice, int64_t{1}));
      }
      scores_ = {piece_, {}};
    } else {
      inverse_cdf_.emplace(call_.out, input_, mode_ == kLogits ? &call_.params[0] : nullptr);
    }
    return are_rows_valid(input_, mode_ == kLogits, needed);
  }

  int64_t positions() const {
    const bool for_each_sample = samples_ != 1 && mode_ != kWeightsWithoutReplacement;
    return count_of(rows_) * (for_each_sample ? samples_ : classes_);
  }
  int64_t cost() const { return count_of(input_.sizes) + count_of(call_.out.sizes); }

  void run(const Keys& keys) {
    if (count_of(call_.out.sizes) == 0) return;
    if (inverse_cdf_) inverse_cdf_->run(keys);
    else if (samples_ == 1) choose_one(keys);
    else choose_highest(keys);
  }

 private:
  static constexpr int64_t kScoresAtOnce = 1 << 18;

  static int argmax_sampler(bool logits) {
    static const int kSamplers[] = {cpu::sampler_named("weight_argmax"),
                                    cpu::sampler_named("logit_argmax")};
    return kSamplers[logits];
  }

  bool are_temperatures_valid() const {
    const Argument& temperatures = call_.params[0];
    if (!temperatures.sizes.empty() &&
        (temperatures.sizes.back() != 1 || !broadcasts_to(temperatures.sizes, input_.sizes))) {
      return false;
    }
    if (temperatures.data &&
        (temperatures.dtype != DType::kFloat64 || temperatures.device != kCpu)) {
      return false;
    }
    Request request{};
    request.sampler = argmax_sampler(true), request.params[0] = temperatures;
    return cpu::first_invalid(request) < 0;
  }

  // Gumbel-max: the sampler finds the best of each segment, and the first of the best wins.
  void choose_one(const Keys& keys) const {
    Request request{};
    request.sampler = argmax_sampler(mode_ == kLogits);
    request.out = scores_.view(), request.inputs[0] = input_, request.params[0] = call_.params[0];
    keys.give_to(request);
    make_argmax(request);
    cpu::draw(describe(request));
    const auto* segments = reinterpret_cast<const Argmax*>(scores_.data());
    int64_t* const out = static_cast<int64_t*>(call_.out.data);
    for (int64_t row = 0, rows = count_of(rows_); row < rows; ++row) {
      const std::span own(segments + row * request.segments, request.segments);
      out[row] = int64_t(std::ranges::max_element(own, {}, &Argmax::score)->index);
    }
  }

  // Gumbel-top-k: the classes with the highest scores, in their order.
  void choose_highest(const Keys& keys) {
    static const int kSampler = cpu::sampler_named("weight_score");
    std::vector<int64_t> start(piece_.size()),
        key_sizes(keys.view.sizes.begin(), keys.view.sizes.end());
    int64_t* out = static_cast<int64_t*>(call_.out.data);
    for (; start[0] < input_.sizes[0]; start[0] += piece_[0]) {
      piece_[0] = std::min(piece_[0], input_.sizes[0] - start[0]);
      const auto narrow = [&](View& view, Extents sizes) {
        const int64_t bytes = start[0] * view.strides[0] * portable::size_of(view.dtype);
        view.data = static_cast<char*>(view.data) + bytes, view.sizes = sizes;
      };
      Request request{};
      request.sampler = kSampler, request.out = scores_.view(), request.out.sizes = piece_;
      request.whole = input_.sizes, request.start = start;
      narrow(request.inputs[0] = input_, piece_);
      keys.give_to(request);
      if (request.key.data) key_sizes[0] = piece_[0], narrow(request.key, key_sizes);
      cpu::draw(describe(request));
      const int64_t rows = count_of(piece_) / classes_;
      keep_highest(rows, out);
      out += rows * samples_;
    }
  }

  void keep_highest(int64_t rows, int64_t* out) const {
    cpu::in_parallel(rows, 4 * classes_, [&](int64_t begin, int64_t end) {
      // A heap suits a few samples. For many, it is quicker to partition all the classes.
      const bool few = samples_ <= 8 + classes_ / 64;
      std::vector<int64_t> order(few ? 0 : classes_);
      for (int64_t row = begin; row < end; ++row) {
        const double* scores = scores_.data() + row * classes_;
        const auto precedes = [&](int64_t a, int64_t b) {
          return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
        };
        const std::span best(out + row * samples_, samples_);
        if (few) {
          std::iota(best.begin(), best.end(), 0);
          std::make_heap(best.begin(), best.end(), precedes);
          for (int64_t next = samples_; next < classes_; ++next) {
            if (scores[next] <= scores[best.front()]) continue;
            std::pop_heap(best.begin(), best.end(), precedes);
            best.back() = next;
            std::push_heap(best.begin(), best.end(), precedes);
          }
        } else {
          std::iota(order.begin(), order.end(), 0);
          std::nth_element(order.begin(), order.begin() + samples_ - 1, order.end(), precedes);
          std::copy_n(order.begin(), samples_, best.begin());
        }
        std::sort(best.begin(), best.end(), precedes);
      }
    });
  }

  const Call& call_;
  const View& input_;
  const Mode mode_;
  Extents rows_;
  int64_t classes_ = 0, samples_ = 0;
  std::vector<int64_t> piece_;
  Scratch<double> scores_;
  std::optional<InverseCdf> inverse_cdf_;
};

}  // namespace torchrand
