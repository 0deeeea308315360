// What attention does to the rows of its weights between two matrix products: the mask, the
// softmax, the dropout and the scores' gradient.
#pragma once

#include "core/unit.h"
#include "cpu/attention_operands.h"
#include "cpu/planes.h"

namespace torchrand::TR_TARGET {

constexpr int kBandRows = 48;  // the most queries whose weights are held at once

// A band of one head's queries.
template <class T>
struct Band {
  HeadOperands<T> head;
  int64_t first, rows;
};

// The scores of a band by one block of keys, of which it sees the first `seen`.
template <class T>
struct Scores {
  int64_t first_key, seen, pitch;
  T *values, *grad_weights;  // the second is null in forward
};

// What one block of keys adds to the softmax of each row of a band.
template <class T>
struct RowSums {
  static constexpr int kRows = (kBandRows + kLanes - 1) / kLanes * kLanes;
  // With e = exp(score - max_score), the sums are those of e, and of e * grad_weight where kept.
  T max_score[kRows], exp_sum[kRows], kept_grad_sum[kRows];
  // These come from all the blocks. A kept weight is e * factor, and a dropped one is 0. A score's
  // gradient is weight * grad_weight - e * baseline.
  T factor[kRows], baseline[kRows];
};

template <class T>
constexpr T kUnseen = -T(HUGE_VAL);

// exp(x) for x <= 0, and 0 where that is no normal number.
template <class T>
TR_INLINE Lanes<T> exp_of_gap(Lanes<T> x) {
  const auto parts = power(x);
  const auto scale = two_to(parts.rounded);
  return select(x < T(kIsFloat<T> ? -87 : -708), Lanes<T>(T(0)), fma(parts.excess, scale, scale));
}

// Sets the factors and baselines of `count` blocks, where block b's sums are sums_of(b).
template <class T>
void join_softmax(int64_t count, int64_t rows, double p, auto sums_of) {
  const Lanes<T> zero = T(0);
  for (int at = 0; at < rows; at += kLanes) {
    Lanes<T> top = kUnseen<T>, all = zero, kept = zero;
    for (int64_t b = 0; b < count; ++b) top = max(load(sums_of(b).max_score + at), top);
    top = select(top == kUnseen<T>, zero, top);
    for (int64_t b = 0; b < count; ++b) {
      RowSums<T>& sums = sums_of(b);
      const auto share =
          count == 1 ? Lanes<T>(T(1)) : exp_of_gap<T>(load(sums.max_score + at) - top);
      store(sums.factor + at, share);
      all = fma(share, load(sums.exp_sum + at), all),
      kept = fma(share, load(sums.kept_grad_sum + at), kept);
    }
    const auto per_sum = select(all == zero, zero, Lanes<T>(T(1)) / all);  // a row may see no key
    const auto factor = per_sum * T(p < 1 ? 1 / (1 - p) : 0), baseline = kept * factor * per_sum;
    for (int64_t b = 0; b < count; ++b) {
      RowSums<T>& sums = sums_of(b);
      const auto share = load(sums.factor + at);
      store(sums.factor + at, share * factor), store(sums.baseline + at, share * baseline);
    }
  }
}

// Turns backward's marked exponentials into the weights after dropout, and the weights' gradient
// into the scores'.
template <class T>
void differentiate_softmax(const Scores<T>& scores, int64_t rows, const RowSums<T>& sums) {
  for (int64_t row = 0; row < rows; ++row) {
    T* const values = scores.values + row * scores.pitch;
    T* const gradients = scores.grad_weights + row * scores.pitch;
    const T factor = sums.factor[row], baseline = sums.baseline[row];
    for (int64_t at = 0; at < scores.seen; at += kLanes) {
      const auto marked = load(values + at), weights = max(Lanes<T>(T(0)), marked) * factor;
      store(values + at, weights);
      store(gradients + at, fma(weights, load(gradients + at), abs(marked) * -baseline));
    }
  }
}

// Masks, exponentiates and drops the scores of a band.
template <class T>
class ScoreDropper {
 public:
  explicit ScoreDropper(const AttentionWork& work) : work_(work), coin_(work.p) {
    stream_.data[kKey] = work.part[W::kKeys].data;
    stream_.key = work.key, stream_.key_gap = work.key_gap, stream_.start = work.start;
  }

  // Replaces the scores by their exponentials. Forward zeroes a dropped one, and backward marks it
  // by its sign. A few rows at a time go through all of it, in the L1 cache.
  template <bool Backward>
  void run(const Band<T>& band, const Scores<T>& scores, RowSums<T>& sums) {
    for (int row = 0; row < sums.kRows; ++row)
      sums.max_score[row] = sums.exp_sum[row] = sums.kept_grad_sum[row] = 0;
    const int64_t together = kTile / scores.seen;
    for (int64_t first = 0; first < band.rows; first += together) {
      const int count = int(min(together, band.rows - first));
      for (int i = 0; i < count; ++i) mask(band, scores, first + i);
      for (int i = 0; i < count; ++i) sums.max_score[first + i] = highest(scores, first + i);
      const Tile tile = tile_of(band, scores, first, count);
      planes_.start(tile);
      for (int i = 0; i < count; ++i) exponentiate<Backward>(scores, first + i, i, sums);
    }
  }

 private:
  using W = AttentionWork;

  Tile tile_of(const Band<T>& band, const Scores<T>& scores, int64_t first, int count) const {
    Tile tile{{scores.seen, {}}, {count, {}}, {}};
    for (const auto& [operand, part] : {std::pair{kKey, W::kKeys}, {kPosition, W::kPositions}}) {
      tile.columns.stride[operand] = work_.part[part].column;
      tile.rows.stride[operand] = work_.part[part].row;
      tile.at[operand] = band.head.offset(part, band.first + first, scores.first_key);
    }
    return tile;
  }

  template <class Stored>
  static void add_mask(T* __restrict to, const Stored* mask, int64_t stride, int64_t count) {
    const auto add = [&] TR_LAMBDA(int64_t step) {
      for (int64_t i = 0; i < count; ++i) {
        if constexpr (std::is_same_v<Stored, Bool>) to[i] += mask[i * step].bits ? 0 : kUnseen<T>;
        else to[i] += cast<T>(mask[i * step]);
      }
    };
    stride == 1 ? add(1) : add(stride);
  }

  // Masks a row, and pads it to whole lanes.
  void mask(const Band<T>& band, const Scores<T>& scores, int64_t row) const {
    T* const values = scores.values + row * scores.pitch;
    const int64_t query = band.first + row, up_to_query = max(query + 1 - scores.first_key, 0);
    const int64_t seen = work_.is_causal ? min(up_to_query, scores.seen) : scores.seen;
    if (const W::Matrix& mask = work_.part[W::kMask]; mask.data) {
      with_storage<kFloating | dtypes(DType::kBool)>(mask.dtype, [&]<class Stored>(Stored) {
        const int64_t at = band.head.offset(W::kMask, query, scores.first_key);
        add_mask(values, static_cast<const Stored*>(mask.data) + at, mask.column, seen);
      });
    }
    for (int64_t at = seen; at < round_up(scores.seen, kLanes); at += kLanes)
      store(values + at, Lanes<T>(kUnseen<T>));
    if (scores.grad_weights)
      store(scores.grad_weights + row * scores.pitch + scores.seen, Lanes<T>(T(0)));
  }

  static T highest(const Scores<T>& scores, int64_t row) {
    const T* const values = scores.values + row * scores.pitch;
    Lanes<T> top = kUnseen<T>;
    for (int64_t at = 0; at < scores.seen; at += kLanes) top = max(load(values + at), top);
    return fold(top, [] TR_LAMBDA(auto a, auto b) { return max(a, b); });
  }

  template <bool Backward>
  TR_INLINE void exponentiate(const Scores<T>& scores, int64_t row, int row_of_tile,
                              RowSums<T>& sums) {
    T* const values = scores.values + row * scores.pitch;
    const T* const gradients = Backward ? scores.grad_weights + row * scores.pitch : nullptr;
    const Lanes<T> zero = T(0), top = sums.max_score[row] == kUnseen<T> ? 0 : sums.max_score[row];
    Lanes<T> all = zero, kept = zero;
    for (int at = 0, count = int(scores.seen); at < count; at += kLanes) {
      const auto e = exp_of_gap<T>(load(values + at) - top);
      Column column{planes_, row_of_tile * count + at};
      const Mask<T> is_dropped = coin_.flip(column);
      all = all + e;
      if constexpr (Backward) kept = fma(select(is_dropped, zero, e), load(gradients + at), kept);
      store(values + at, select(is_dropped, Backward ? -e : zero, e));
    }
    const auto add = [] TR_LAMBDA(auto a, auto b) { return a + b; };
    sums.exp_sum[row] = fold(all, add);
    if (Backward) sums.kept_grad_sum[row] = fold(kept, add);
  }

  const AttentionWork& work_;
  const Coin<double> coin_;
  Work stream_;  // only what says where a position lies
  Planes planes_{stream_};
};

}  // namespace torchrand::TR_TARGET
