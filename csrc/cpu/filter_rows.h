// The driver of the samplers that filter. One thread takes a whole row, which stays in its cache.
#pragma once

#include "core/float_mode.h"
#include "cpu/transfer.h"
#include "distributions/filter.h"

namespace torchrand::TR_TARGET {

template <class T>
class FilteredRow {
 public:
  using Order = Signed<T>;
  static constexpr int kLeaders = 256;
  const int64_t classes;
  Order lowest, leading, highest;

  explicit FilteredRow(const Work& work)
      : classes(work.axis[0].size),
        work_(work),
        logits_(new T[2 * (classes + kLanes)]),
        listed_(logits_ + classes + kLanes) {}
  FilteredRow(const FilteredRow&) = delete;
  ~FilteredRow() { delete[] logits_; }

  // `first` is a tile of the row's first class.
  void read(const Tile& first) {
    const Order masked = order_of<T>(kMasked), last = order_of<T>(-kMasked);
    Lanes<Order> low = last;
    alignas(64) Order highs[kLeaders], lows[kLanes];
    for (Order& high : highs) high = masked;
    for_each_piece(first, [&](const Tile& tile, T* logits) {
      read_tile(work_, tile, kInput, kDTypeOf<T>, logits);
      for (int i = tile.size(); i % kLanes; ++i) logits[i] = kMasked;
      for (int at = 0; at < tile.size(); at += kLanes) {
        const auto order = order_of<T>(load(logits + at)), high = load(highs + at % kLeaders);
        low = min(select(order == masked, low, order), low);
        store(highs + at % kLeaders, max(order, high));
      }
    });
    store(lows, low);
    lowest = leading = last, highest = masked;
    for (const Order order : lows) lowest = min(lowest, order);
    for (const Order order : highs) leading = min(leading, order), highest = max(highest, order);
    list_low_ = highest, list_high_ = masked;
  }

  void write(const Tile& first, T least) {
    for_each_piece(first, [&](const Tile& tile, T* logits) {
      for (int at = 0; at < tile.size(); at += kLanes) {
        const auto logit = load(logits + at);
        store(logits + at, select(logit < least, Lanes<T>(kMasked), logit));
      }
      write_tile(work_, tile, kDTypeOf<T>, logits);
    });
  }

  void tally(const Bins<T> bins, auto amount) {
    const int64_t count = list(bins);
    used_ = bins.count();
    memset(sums_, 0, used_ * sizeof *sums_);
    for (int64_t first = 0; first < count; first += kBatch) {
      alignas(64) Unsigned<T> own_bins[kBatch];
      alignas(64) uint64_t amounts[kBatch];
      const int size = int(min(count - first, kBatch));
      for (int at = 0; at < size; at += kLanes) {
        const auto logit = load(listed_ + first + at);
        store(own_bins + at, bins.bin_of(order_of<T>(logit)));
        store(amounts + at, amount(logit));
      }
      TR_UNROLL
      for (int i = 0; i < size; ++i) sums_[own_bins[i]] += amounts[i];
    }
  }

  uint64_t total() const {
    uint64_t sum = 0;
    for (int bin = 0; bin < used_; ++bin) sum += sums_[bin];
    return sum;
  }

  int reach(uint64_t& goal) const {
    int bin = 0;
    while (sums_[bin] < goal) goal -= sums_[bin++];
    return bin;
  }

 private:
  static constexpr T kMasked = T(-kInfinity);
  static constexpr int kBatch = 256;

  void for_each_piece(Tile tile, auto visit) {
    for (int64_t at = 0; at < classes; at += kTile) {
      tile.columns.size = min(classes - at, kTile);
      visit(tile, logits_ + at);
      for (const int i : {kOut, kInput}) tile.at[i] += kTile * tile.columns.stride[i];
    }
  }

  // Gathers the logits that the bins hold, from the last list if that has them all.
  int64_t list(const Bins<T> bins) {
    const bool narrows = list_low_ <= bins.low && bins.high <= list_high_;
    const T* const from = narrows ? listed_ : logits_;
    const int64_t before = narrows ? listed_count_ : classes;
    int64_t count = 0;
    for (int64_t at = 0; at < before; at += kLanes) {
      const auto logit = load(from + at);
      const auto holds = bins.holds(order_of<T>(logit));
      if (!any(holds)) continue;
      uint64_t held = lane_bits(holds);
      if (held == ~uint64_t{0} >> (64 - kLanes)) store(listed_ + count, logit), count += kLanes;
      else
        for (; held; held &= held - 1) listed_[count++] = from[at + __builtin_ctzll(held)];
    }
    store(listed_ + count, Lanes<T>(kMasked));
    list_low_ = bins.low, list_high_ = bins.high;
    return listed_count_ = count;
  }

  const Work& work_;
  T *const logits_, *const listed_;
  int64_t listed_count_ = 0;
  Order list_low_, list_high_;
  int used_ = 0;
  uint64_t sums_[kMostBins];
};

template <class S>
void filter_rows(const Work& work, int64_t begin, int64_t end) {
  const FloatMode mode;
  FilteredRow<typename S::Value> row(work);
  for (; begin < end; ++begin) {
    Tile first{work.axis[0], {1, {}}, {}};
    first.columns.size = 1;
    for (int64_t axis = 1, rest = begin; rest; rest /= work.axis[axis++].size) {
      for (int i = 0; i < kOperands; ++i)
        first.at[i] += rest % work.axis[axis].size * work.axis[axis].stride[i];
    }
    Doubles params[S::kParams];
    for (int i = 0; i < S::kParams; ++i) {
      double own[kLanes] = {reinterpret<double>(work.constant[i])};
      if (work.data[kParam + i]) read_tile(work, first, kParam + i, DType::kFloat64, own);
      params[i] = own[0];
    }
    row.read(first);
    row.write(first, construct<S>(format_of(work.dtype[kOut]), params).least_kept(row));
  }
}

}  // namespace torchrand::TR_TARGET
