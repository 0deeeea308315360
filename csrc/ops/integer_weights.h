// Each class's share of its row, scaled so that the highest is a power of two and a row's shares
// can be summed as integers. Such a sum does not depend on its order, and so is the same on a GPU.
#pragma once

#include <cmath>
#include <utility>

#include "ops/classes.h"

namespace torchrand {

// A few short rows, or a piece of one long row. No temporary has the size of the input.
class ShareBlock {
 public:
  int64_t first_row = 0, rows = 0;
  int64_t first_class = 0, classes = 0;

  // `temperatures` broadcasts to (*rows, 1), and is null if the input holds weights.
  ShareBlock(const View& input, const View* temperatures, int64_t least_piece, int64_t begin)
      : input_(input),
        read_classes_(class_reader(input.dtype)),
        temperatures_(temperatures),
        length_(input.sizes.back()),
        piece_(std::min(length_, std::max({length_ / 32, least_piece, int64_t{1} << 15}))),
        most_rows_(std::max(2048 / length_, int64_t{1})),
        scale_(std::ldexp(1.0, 62 - std::bit_width(uint64_t(length_ - 1)))),
        temperature_strides_(strides_of(temperatures, rows_of(input))),
        input_at_(rows_of(input), input.strides, begin),
        temperature_at_(rows_of(input), temperature_strides_, begin),
        rows_(most_rows_),
        shares_({}, {most_rows_ * piece_}) {
    first_row = begin;
  }

  const double* shares_of(int64_t row) const { return shares_.data() + row * classes; }
  // At a temperature of 0, the classes with the highest logit have equal shares, and others none.
  bool is_greedy(int64_t row) const { return rows_[row].temperature == 0; }

  // Moves to the next rows before `end`, and returns whether there are any.
  bool next_rows(int64_t end) {
    first_row += rows, rows = std::min(most_rows_, end - first_row);
    for (int64_t i = 0; i < rows; ++i) {
      Row& row = rows_[i] = {input_at_.next(), -HUGE_VAL, 1};
      if (temperatures_) {
        const auto* each = static_cast<const double*>(temperatures_->data);
        row.temperature =
            each ? each[temperature_at_.next()] : std::bit_cast<double>(temperatures_->bits);
      }
      for (int64_t at = 0; at < length_; at += piece_) {
        const double* values = read(i, at);
        row.top = std::max(row.top, highest(values, classes));
      }
    }
    is_computed_ = false;
    return rows > 0;
  }

  // Calls visit() for each piece of the present rows, with its shares computed.
  template <class Visit>
  void for_each_piece(Visit visit) {
    for (first_class = 0; first_class < length_; first_class += piece_) {
      if (!is_whole()) read(0, first_class);
      if (!is_whole() || !std::exchange(is_computed_, true)) compute();
      visit();
    }
  }

 private:
  struct Row {
    int64_t offset;
    double top, temperature;
  };

  bool is_whole() const { return piece_ == length_; }

  static std::vector<int64_t> strides_of(const View* temperatures, Extents rows) {
    std::vector<int64_t> strides(rows.size());
    for (int dim = 0, dims = int(rows.size()); temperatures && dim < dims; ++dim) {
      const int own = int(temperatures->sizes.size());
      strides[dim] = stride_along(*temperatures, own, dims + 1 - own, dim, rows[dim]);
    }
    return strides;
  }

  // The compiler would take a maximum one value at a time.
  static double highest(const double* values, int64_t count) {
    typedef double Pair __attribute__((vector_size(16), aligned(8)));
    Pair a{values[0], values[0]}, b = a;
    for (; count >= 4; count -= 4, values += 4) {
      const Pair* next = reinterpret_cast<const Pair*>(values);
      a = a > next[0] ? a : next[0], b = b > next[1] ? b : next[1];
    }
    double top = std::max(std::max(a[0], a[1]), std::max(b[0], b[1]));
    while (count > 0) top = std::max(top, values[--count]);
    return top;
  }

  const double* read(int64_t row, int64_t at) {
    classes = std::min(piece_, length_ - at);
    double* const to = shares_.data() + row * classes;
    const int64_t stride = input_.strides.back();
    read_classes_(input_.data, rows_[row].offset + at * stride, stride, classes, to);
    return to;
  }

  void compute() {
    const int64_t count = classes, all = rows * count;
    const double scale = scale_;
    for (int64_t row = 0; row < rows; ++row) {
      double* const values = shares_.data() + row * count;
      const double top = rows_[row].top, temperature = rows_[row].temperature;
      if (!temperatures_) {
        for (int64_t i = 0; i < count; ++i) values[i] = values[i] / top * scale;
      } else if (temperature != 0) {
        for (int64_t i = 0; i < count; ++i) values[i] = (values[i] - top) / temperature;
      } else {
        for (int64_t i = 0; i < count; ++i) values[i] = values[i] == top ? 0 : -HUGE_VAL;
      }
    }
    if (!temperatures_) return;
    static const int kExp = cpu::sampler_named("exp");
    const int64_t one = 1;
    double* const values = shares_.data();
    Request request{};
    request.sampler = kExp;
    request.out = request.inputs[0] = {values, DType::kFloat64, {&all, 1}, {&one, 1}};
    cpu::draw_serially(describe(request));
    for (int64_t i = 0; i < all; ++i) values[i] *= scale;
  }

  const portable::FloatMode mode_;
  const View& input_;
  const ClassReader read_classes_;
  const View* const temperatures_;
  const int64_t length_, piece_, most_rows_;
  const double scale_;
  const std::vector<int64_t> temperature_strides_;
  Cursor input_at_, temperature_at_;
  std::vector<Row> rows_;
  Scratch<double> shares_;
  bool is_computed_ = false;
};

// Calls visit(block) for each block of the input's rows, on the pool's threads.
template <class Visit>
void for_each_block(const View& input, const View* temperatures, int64_t samples, Visit visit) {
  const int64_t cost = 4 * (input.sizes.back() + samples);
  cpu::in_parallel(count_of(rows_of(input)), cost, [&](int64_t begin, int64_t end) {
    ShareBlock block(input, temperatures, samples, begin);
    while (block.next_rows(end)) visit(block);
  });
}

}  // namespace torchrand
