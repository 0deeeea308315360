// Seeded draws with hostile shapes, strides, keys and parameters. Every tensor has an allocation of
// exactly its own size, so that the address sanitizer sees any stray access.
#pragma once

#include <cmath>
#include <deque>
#include <numeric>
#include <random>
#include <utility>

#include "cpu/portable.h"
#include "cpu/target.h"
#include "ops/layout.h"

namespace torchrand {

class RandomCase {
 public:
  Request request{};

  RandomCase(int sampler, const Signature& signature, uint64_t seed) : random_(seed) {
    request.sampler = sampler, request.packs = signature.packs;
    plain_ = chance(2), alike_ = chance(2);
    auto& sizes = keep({});
    for (int dims = below(4); dims > 0; --dims) sizes.push_back(pick({1, 2, 3, 4, 5, 8, 9, 20}));
    const bool on_rows = signature.takes_argmax || signature.filters;
    if (on_rows || !chance(12)) {
      const int at = plain_ ? int(sizes.size()) : below(int(sizes.size()) + 1);
      const int64_t size =
          sizes.size() > 1 ? pick({1, 7, 16, 33, 64}) : pick({24, 129, 1024, 4099});
      sizes.insert(sizes.begin() + at, size);
    }

    const DType dtype = result_dtype(signature);
    auto& stored = keep(sizes);
    if (signature.takes_argmax) {  // a CPU leaves any further segments as they were
      stored.back() = chance(2) ? 32 * (1 + below(2)) : (sizes.back() + kTile - 1) / kTile;
      stored.push_back(2);
    }
    const bool plain = std::exchange(plain_, plain_ || on_rows);
    request.out =
        tensor(stored, dtype, [&](auto) { return signature.takes_argmax ? -HUGE_VAL : 0; });
    plain_ = plain;
    // One bad class spoils its row, and would hide what became of the others.
    const bool tame = on_rows && !chance(4);
    for (int i = 0; i < signature.inputs; ++i) {
      const DType own = signature.takes_argmax || chance(3) ? real_dtype(signature.value) : dtype;
      request.inputs[i] = tensor(i && !plain_ ? thinned(sizes) : sizes, own, [&](auto stored) {
        if (std::is_integral_v<decltype(stored)>) return 0.0;
        if (signature.filters && tame) return chance(9) ? -HUGE_VAL : (below(999) - 700) / 61.0;
        return tame ? below(40) * 0.125 : chance(20) ? hostile() : ordinary();
      });
    }

    const int rows = int(sizes.size()) - signature.takes_argmax;
    const bool batched = rows > 0 && chance(4);
    auto& keys = keep({sizes.begin(), sizes.begin() + (batched ? 1 + below(rows) : 0)});
    keys.push_back(2);
    request.single_key = {random_(), offset()};
    if (batched || chance(3))
      request.key = tensor(keys, DType::kUInt64, [&](auto) { return offset(); });

    if (signature.takes_argmax) {
      make_argmax(request);
    } else if (signature.filters) {
      request.key = {};
      make_filter(request);
    } else if (signature.packs || chance(2)) {
      auto &whole = keep(sizes), &start = keep(sizes);
      for (size_t i = 0; i < sizes.size(); ++i) {
        const int margin = pick({0, 0, 3, 8, 4000});
        start[i] = chance(2) ? margin : below(margin + 1);
        const int covers = signature.packs && i + 1 == sizes.size() ? kPackedBits : 1;
        whole[i] = chance(4) ? 1 : sizes[i] * covers - below(covers) + margin;
      }
      request.whole = whole, request.start = start;
    }
  }

  // Each call gives other parameters, which may well be invalid.
  void choose_params(const Signature& signature) {
    const bool varying = chance(3) && !signature.packs, wild = chance(2);
    for (int i = 0; i < signature.params; ++i) {
      const double values[] = {wild && chance(2) ? hostile() : ordinary(), ordinary()};
      const auto value = [&](auto stored) {
        const double x = values[varying && chance(2)];
        using Stored = decltype(stored);
        if constexpr (std::is_same_v<Stored, int64_t>)
          return std::abs(x) < 1e18 ? int64_t(x) : int64_t(random_());
        else return std::is_integral_v<Stored> ? 0 : x;
      };
      View& param = request.params[i] = {};
      const DType dtype =
          signature.param == DType::kInt64 ? signature.param : real_dtype(signature.param);
      const Extents most = signature.filters ? request.whole : request.out.sizes;
      const Extents sizes = chance(2) ? most : thinned(most);
      if (varying && chance(2)) param = tensor(sizes, dtype, value);
      else if (signature.param == DType::kInt64) param.bits = value(int64_t{});
      else param.bits = portable::reinterpret<uint64_t>(value(double{}));
    }
  }

  // The output's whole allocation.
  std::vector<char>& output() { return memory_.front(); }

 private:
  int below(int n) { return int(random_() % n); }
  bool chance(int one_in) { return below(one_in) == 0; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(int(choices.size()))];
  }

  DType real_dtype(DType widest) {
    return pick({widest, DType::kFloat32, DType::kFloat16, DType::kBFloat16});
  }

  DType result_dtype(const Signature& signature) {
    const std::string_view name = signature.name;
    if (signature.packs) return DType::kInt32;
    if (name == "bernoulli" && chance(3)) return pick({DType::kBool, DType::kUInt8, DType::kInt64});
    if (name == "randint" && chance(2)) return pick({DType::kInt32, DType::kInt16});
    if (name == "stochastic_round" && chance(2)) return DType(int(DType::kFloat8E4M3) + below(4));
    const bool narrows = signature.value == DType::kFloat32 || signature.inputs == 2;
    return narrows ? real_dtype(DType::kFloat32) : signature.value;
  }

  double ordinary() {
    return pick({-2.0, 0.0, 0.125, 0.3, 0.7, 1.0, 2.5, 4.0, 5.0, 7.0, 30.0, 100.0, 1e3});
  }
  double hostile() {
    return pick({1.0, 1.0, -1.0}) *
           pick({0.0, 5e-324, 1e-300, 1e-40, 1e-9, 1e-4, 1 - 1e-16, 65504.0, 1e8, 0x1p53, 1e16,
                 3e38, 1e300, 1.7e308, HUGE_VAL, double{NAN}});
  }
  uint64_t offset() {
    const uint64_t near = pick<uint64_t>({0, 0, random_(), uint64_t{1} << 34, uint64_t{1} << 35});
    return (near - below(3000)) & (chance(4) ? ~uint64_t{0} : ~uint64_t{7});
  }

  std::vector<int64_t>& keep(std::vector<int64_t> extents) {
    return extents_.emplace_back(std::move(extents));
  }

  // A shape that broadcasts to `sizes`.
  Extents thinned(Extents sizes) {
    auto& own = keep({sizes.begin() + (chance(2) ? 0 : below(int(sizes.size()) + 1)), sizes.end()});
    for (auto& size : own) size = chance(3) ? 1 : size;
    return own;
  }

  template <class Value>
  View tensor(Extents sizes, DType dtype, Value value) {
    std::vector<int> order(sizes.size());
    std::iota(order.rbegin(), order.rend(), 0);
    for (int i = 1; !plain_ && i < int(order.size()); ++i) std::swap(order[i], order[below(i + 1)]);
    if (memory_.empty()) order_ = order;
    else if (alike_ && !plain_ && order.size() == order_.size()) order = order_;
    auto& strides = keep({sizes.begin(), sizes.end()});
    const int skipped = plain_ ? 0 : below(2);
    int64_t stride = 1, span = 1 + skipped;
    for (const int dim : order) {
      strides[dim] = stride = plain_ || !chance(4) ? stride : pick({2 * stride, stride + 1});
      span += stride * (sizes[dim] - 1);
      stride *= sizes[dim];
    }
    char* data = memory_.emplace_back(span * portable::size_of(dtype)).data();
    portable::with_storage(dtype, [&]<class Stored>(Stored) {
      for (int64_t i = 0; i < span; ++i)
        reinterpret_cast<Stored*>(data)[i] = portable::cast<Stored>(value(Stored{}));
    });
    return {data + skipped * portable::size_of(dtype), dtype, sizes, strides};
  }

  std::mt19937_64 random_;
  bool plain_;  // contiguous and aligned, as the fast paths want
  bool alike_;  // whether the operands' dimensions lie in memory in the output's order
  std::vector<int> order_;
  std::deque<std::vector<int64_t>> extents_;
  std::deque<std::vector<char>> memory_;
};

}  // namespace torchrand
