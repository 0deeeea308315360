// Several samples with replacement from each row, on the CPU. Each sample is a randint below the
// sum of the row's integer shares, which is then placed among their prefix sums.
#pragma once

#include "ops/integer_weights.h"

namespace torchrand {

class InverseCdf {
 public:
  // `temperatures` broadcasts to (*rows, 1), and is null if the input holds weights.
  InverseCdf(const View& out, const View& input, const View* temperatures)
      : out_(out),
        input_(input),
        temperatures_(temperatures),
        classes_(input.sizes.back()),
        samples_(out.sizes.back()),
        totals_(rows_of(input), {1}) {
    if (count_of(input.sizes) <= kMostKept) kept_sums_ = {input.sizes, {}};
  }

  void run(const Keys& keys) {
    std::fill_n(totals_.data(), count_of(rows_of(input_)), 0);
    for_each_block(input_, temperatures_, samples_, [&](ShareBlock& block) { add_up(block); });
    draw_integers(out_, keys, 0, totals_.view());
    if (!kept_sums_.data()) {
      for_each_block(input_, temperatures_, samples_, [&](ShareBlock& block) { place(block); });
      return;
    }
    for (int64_t row = 0, rows = count_of(rows_of(input_)); row < rows; ++row) {
      const int64_t* sums = kept_sums_.data() + row * classes_;
      const int64_t count = classes_;
      for (int64_t& drawn : drawn_for(row)) drawn = count_at_most(sums, count, drawn);
    }
  }

 private:
  // Up to this many prefix sums are kept from the first pass. More are computed again.
  static constexpr int64_t kMostKept = 1 << 15;

  std::span<int64_t> drawn_for(int64_t row) const {
    return {static_cast<int64_t*>(out_.data) + row * samples_, size_t(samples_)};
  }

  // Continues `sum` over one row of the block, and writes each prefix sum.
  static int64_t accumulate(const ShareBlock& block, int64_t row, int64_t sum, int64_t* sums) {
    const double* shares = block.shares_of(row);
    const int64_t count = block.classes;
    if (block.is_greedy(row)) {  // the first of the highest takes all
      for (int64_t i = 0; i < count; ++i) sums[i] = sum = sum ? sum : int64_t(shares[i]);
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) sums[i] = sum += int64_t(shares[i]);
    }
    return sum;
  }

  void add_up(ShareBlock& block) const {
    std::vector<int64_t> unkept;
    block.for_each_piece([&] {
      if (!kept_sums_.data()) unkept.resize(block.classes);
      for (int64_t i = 0, row = block.first_row; i < block.rows; ++i, ++row) {
        int64_t* const sums =
            kept_sums_.data() ? kept_sums_.data() + row * classes_ : unkept.data();
        totals_.data()[row] = accumulate(block, i, totals_.data()[row], sums);
      }
    });
  }

  // How many of the sorted `sums` are at most x. It has no branch that could be mispredicted.
  static int64_t count_at_most(const int64_t* sums, uint64_t count, int64_t x) {
    uint64_t low = 0;
    for (; count > 1; count -= count / 2)
      low += -uint64_t{sums[low + count / 2 - 1] <= x} & count / 2;
    return low + (sums[low] <= x);
  }

  // Replaces each drawn integer with its class. Until a row's last piece, one that has been placed
  // is marked by holding the complement of its class.
  void place(ShareBlock& block) const {
    std::vector<int64_t> sums;
    int64_t before = 0;  // a row has earlier pieces only if it is alone in its block
    block.for_each_piece([&] {
      sums.resize(block.classes);
      for (int64_t i = 0; i < block.rows; ++i) {
        const int64_t sum = accumulate(block, i, before, sums.data());
        for (int64_t& drawn : drawn_for(block.first_row + i)) {
          if (uint64_t(drawn) >= uint64_t(sum)) continue;
          drawn = ~(block.first_class + count_at_most(sums.data(), block.classes, drawn));
        }
      }
      before = sums.back();
    });
    for (int64_t i = 0; i < block.rows; ++i) {
      for (int64_t& drawn : drawn_for(block.first_row + i)) drawn = ~drawn;
    }
  }

  const View out_;
  const View& input_;
  const View* temperatures_;
  const int64_t classes_, samples_;
  Scratch<int64_t> totals_, kept_sums_;
};

}  // namespace torchrand
