// Seeded cases of the updates and of attention, for fuzz.cpp. Every tensor has an allocation of
// exactly its own size.
#pragma once

#include <random>

#include "cpu/portable.h"
#include "cpu/target.h"
#include "ops/layout.h"

namespace torchrand {

// A ParallelFor that cuts the range as threads might.
inline void in_uneven_pieces(int64_t count, int64_t, Task task, const void* context) {
  task(count / 3, count, context);
  if (count / 3) task(0, count / 3, context);
}

// Matrices that are the same for every target that is given the same seed.
class Matrices {
 public:
  std::vector<std::vector<char>> all;

  explicit Matrices(uint64_t seed) : random_(seed) { all.reserve(16); }

  int64_t below(int64_t end) { return int64_t(random_() % end); }
  uint64_t bits() { return random_(); }

  // Its values are in [0, 2).
  void* make(DType dtype, int64_t count) {
    std::vector<char>& memory = all.emplace_back(count * portable::size_of(dtype));
    dtypes_.push_back(dtype);
    portable::with_storage(dtype, [&]<class Stored>(Stored) {
      for (int64_t i = 0; i < count; ++i)
        reinterpret_cast<Stored*>(memory.data())[i] = portable::cast<Stored>(below(128) / 64.0);
    });
    return memory.data();
  }

  bool is_near(const Matrices& other, double tolerance) const {
    bool near = true;
    for (size_t k = 0; k < all.size(); ++k) {
      portable::with_storage(dtypes_[k], [&]<class Stored>(Stored) {
        for (size_t i = 0; i < all[k].size(); i += sizeof(Stored)) {
          const auto value = [&](const Matrices& own) {
            return portable::cast<double>(*reinterpret_cast<const Stored*>(&own.all[k][i]));
          };
          near &= std::abs(value(*this) - value(other)) <= tolerance * (1 + std::abs(value(other)));
        }
      });
    }
    return near;
  }

 private:
  std::mt19937_64 random_;
  std::vector<DType> dtypes_;
};

// Returns the tolerance of its results.
inline double run_update(const Target& target, Matrices& m) {
  const DType dtype = DType(int(DType::kBFloat16) + m.below(3));
  const int64_t sizes[] = {1 + m.below(40), 1 + m.below(130)}, size = sizes[0] * sizes[1];
  const int64_t strides[2][2] = {{sizes[1], 1}, {1, sizes[0]}}, layout = m.below(2);
  Request request{};
  for (View* view : {request.inputs, request.inputs + 1, request.params, request.params + 1})
    *view = {m.make(dtype, size), dtype, sizes, strides[m.below(4) ? layout : 1 - layout]};
  request.out = request.inputs[0];
  const Key keys[] = {{m.bits(), m.bits()}, {m.bits(), m.bits()}};
  const double scales[] = {0.5, -0.01};
  const UpdateKind kind = UpdateKind(m.below(3));
  const bool is_noise = kind == UpdateKind::kAddNoise;
  TensorUpdate tensor{describe(request), size, {{keys}, 0.01, 3}};
  if (!is_noise) tensor.own.key = keys[0];
  const ListNumbers shared{
      true, 2 * is_noise, scales, {1, 1e-3, 0.1, 1e-3, 1e-8}, {0.99, 0.03, m.below(2) == 0}};
  const ListUpdate list{kind, shared, &tensor, 1};
  target.update(list, tensor, size / 3, size), target.update(list, tensor, 0, size / 3);
  return 0;
}

inline double run_attention(const Target& target, Matrices& m) {
  using W = AttentionWork;
  W work{};
  const DType dtype = DType(int(DType::kBFloat16) + m.below(3));
  work.axes = 1, work.axis[0].size = 1, work.heads = 1 + m.below(2);
  work.keys = m.below(8) ? 1 + m.below(140) : 1000 + m.below(1200);
  work.queries = 1 + m.below(work.keys < 1000 ? 60 : 3);
  work.width = 1 + m.below(20), work.value_width = 1 + m.below(m.below(4) ? 20 : 70);
  work.p = 0.3, work.q_scale = work.k_scale = 0.4, work.key = {m.bits(), m.bits()};
  work.is_causal = m.below(2), work.is_backward = m.below(2);
  const auto add = [&](int part, DType own, int64_t heads, int64_t rows, int64_t columns) {
    const bool is_transposed = !m.below(4);
    work.part[part] = {m.make(own, heads * rows * columns), own, heads > 1 ? rows * columns : 0,
                       is_transposed ? 1 : columns, is_transposed ? rows : 1};
  };
  for (int gradient = 0; gradient <= W::kDq * work.is_backward; gradient += W::kDq) {
    add(W::kQ + gradient, dtype, work.heads, work.queries, work.width);
    add(W::kK + gradient, dtype, 1, work.keys, work.width);
    add(W::kV + gradient, dtype, 1, work.keys, work.value_width);
  }
  add(W::kResult, dtype, work.heads, work.queries, work.value_width);
  if (!work.is_causal && m.below(2)) {
    add(W::kMask, m.below(2) ? dtype : DType::kBool, 1, work.queries, work.keys);
    if (work.is_backward)
      add(W::kDmask, std::max(dtype, DType::kFloat32), 1, work.queries, work.keys);
  }
  work.part[W::kPositions] = {nullptr, DType::kInt64, work.queries * work.keys, work.keys, 1};
  const auto allocate = [](int64_t bytes) {
    return std::memset(std::aligned_alloc(64, bytes), 0xFF, bytes);  // NaN, if it is read
  };
  target.attend(work, {int(1 + m.below(3)), in_uneven_pieces, allocate});
  return dtype == DType::kFloat64 ? 1e-12 : dtype == DType::kFloat32 ? 1e-4 : 1e-2;
}

}  // namespace torchrand
