// softmax(input / temperature) over the last dimension, on the CPU, with the same bits as on a GPU.
// The one parameter is the temperature. It draws nothing.
#pragma once

#include "ops/integer_weights.h"

namespace torchrand {

class Softmax {
 public:
  explicit Softmax(const Call& call)
      : out_(call.out), input_(call.inputs[0]), temperature_(call.params[0]) {}

  bool check() const {
    return !out_.sizes.empty() && std::ranges::equal(out_.sizes, input_.sizes) &&
           std::bit_cast<double>(temperature_.bits) > 0;
  }

  int64_t positions() const { return 0; }
  int64_t cost() const { return count_of(out_.sizes); }

  void run(const Keys&) const {
    if (cost() == 0) return;
    cpu::advise_huge_pages(out_.data, cost() * portable::size_of(out_.dtype));
    with_weight_type(out_.dtype, [&]<class Stored>(Stored) {
      for_each_block(input_, &temperature_, 0,
                     [&](ShareBlock& block) { normalise(block, static_cast<Stored*>(out_.data)); });
    });
  }

 private:
  struct Total {
    uint64_t sum = 0;
    bool is_nan = false;
  };

  template <class Stored>
  void normalise(ShareBlock& block, Stored* out) const {
    std::vector<Total> totals(block.rows);
    block.for_each_piece([&] {
      for (int64_t row = 0; row < block.rows; ++row) {
        Total total = totals[row];
        for (const double share : std::span(block.shares_of(row), block.classes)) {
          // Beside a NaN, the row's highest may have been missed, and a share be of any size.
          const bool fits = share <= 0x1p62;
          // The sum rounds a small share to a whole number. A large one is whole already.
          total.sum += int64_t(share < 0x1p52 ? share + 0x1p52 - 0x1p52 : fits ? share : 0);
          total.is_nan |= !fits;
        }
        totals[row] = total;
      }
    });
    block.for_each_piece([&] {
      for (int64_t row = 0, count = block.classes; row < block.rows; ++row) {
        const double total = totals[row].is_nan ? std::nan("") : double(int64_t(totals[row].sum));
        const double* shares = block.shares_of(row);
        Stored* to = out + (block.first_row + row) * out_.sizes.back() + block.first_class;
        for (int64_t i = 0; i < count; ++i) to[i] = portable::cast<Stored>(shares[i] / total);
      }
    });
  }

  const View &out_, &input_, &temperature_;
};

}  // namespace torchrand
