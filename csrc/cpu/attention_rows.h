// What attention does to the rows of its weights between two matrix products: the mask, the
// softmax, the dropout and the scores' gradient. A few rows at a time go through all of it, in the
// L1 cache.
#pragma once

#include "core/attention_work.h"
#include "core/unit.h"
#include "cpu/planes.h"

namespace torchrand::TR_TARGET {

// Where one head's matrices are: an offset for each part.
struct Head {
  int64_t at[AttentionWork::kParts];
};

// Some queries of a head, and the scores of the keys that they see. Rows are `pitch` apart.
template <class T>
struct Band {
  Head head;
  int64_t first, rows, seen, pitch;
  T *scores, *by_weights;     // the second is the gradient by the weights, and null in forward
  T factors[kAttentionBand];  // what each row of exponentials is multiplied by to give the weights
};

template <class T>
class AttentionRows {
 public:
  explicit AttentionRows(const AttentionWork& work) : work_(work), coin_(work.p) {
    stream_.data[kKey] = work.part[W::kKeys].data;
    stream_.key = work.key, stream_.key_gap = work.key_gap, stream_.start = work.start;
  }

  // Forward turns the scores into the exponentials that are kept. Backward turns them into the
  // weights after dropout, and `by_weights` into the gradient by the scores.
  template <bool Backward>
  void run(Band<T>& band) {
    const int64_t together = max(kTile / band.seen, 1);
    for (int64_t first = 0; first < band.rows; first += together) {
      const int count = int(min(together, band.rows - first));
      Sums sums[kAttentionBand];
      for (int i = 0; i < count; ++i) sums[i] = {highest(band, first + i), 0, 0};
      for (int64_t from = 0; from < band.seen; from += kTile) {
        const Tile tile = tile_of(band, first, count, from);
        planes_.start(tile);
        for (int i = 0; i < count; ++i)
          exponentiate<Backward>(band, first + i, from, int(tile.columns.size), i, sums[i]);
      }
      for (int i = 0; i < count; ++i) {
        const T per_sum = sums[i].all == 0 ? 0 : 1 / sums[i].all;  // a row may see no key
        const T factor = band.factors[first + i] = per_sum * T(work_.p < 1 ? 1 / (1 - work_.p) : 0);
        if (Backward) differentiate(band, first + i, factor, sums[i].kept * factor * per_sum);
      }
    }
  }

 private:
  using W = AttentionWork;
  static constexpr T kUnseen = -T(HUGE_VAL);

  struct Sums {
    T top, all, kept;  // the last is of the kept exponentials, times their gradients
  };

  int64_t offset(const Band<T>& band, int part, int64_t row) const {
    return band.head.at[part] + (band.first + row) * work_.part[part].row;
  }

  Tile tile_of(const Band<T>& band, int64_t first, int count, int64_t from) const {
    Tile tile{{min(band.seen - from, kTile), {}}, {count, {}}, {}};
    for (const auto& [operand, part] : {std::pair{kKey, W::kKeys}, {kPosition, W::kPositions}}) {
      tile.columns.stride[operand] = work_.part[part].column;
      tile.rows.stride[operand] = work_.part[part].row;
      tile.at[operand] = offset(band, part, first) + from * work_.part[part].column;
    }
    return tile;
  }

  template <class Stored>
  static void add_mask(T* __restrict scores, const Stored* mask, int64_t stride, int64_t count) {
    const auto add = [&] TR_LAMBDA(int64_t step) {
      for (int64_t i = 0; i < count; ++i) {
        if constexpr (std::is_same_v<Stored, Bool>) scores[i] += mask[i * step].bits ? 0 : kUnseen;
        else scores[i] += cast<T>(mask[i * step]);
      }
    };
    stride == 1 ? add(1) : add(stride);
  }

  // Masks a row, pads it to whole lanes, and gives its highest score, or 0 if it sees no key.
  T highest(const Band<T>& band, int64_t row) const {
    T* const scores = band.scores + row * band.pitch;
    const int64_t seen = work_.is_causal ? min(band.first + row + 1, band.seen) : band.seen;
    if (const W::Matrix& mask = work_.part[W::kMask]; mask.data) {
      with_storage<kFloating | dtypes(DType::kBool)>(mask.dtype, [&]<class Stored>(Stored) {
        const auto* own = static_cast<const Stored*>(mask.data) + offset(band, W::kMask, row);
        add_mask(scores, own, mask.column, seen);
      });
    }
    for (int64_t at = seen; at < round_up(band.seen, kLanes); at += kLanes)
      store(scores + at, Lanes<T>(kUnseen));
    if (band.by_weights) store(band.by_weights + row * band.pitch + band.seen, Lanes<T>(T(0)));
    Lanes<T> top = kUnseen;
    for (int64_t at = 0; at < seen; at += kLanes) top = max(load(scores + at), top);
    const T found = fold(top, [] TR_LAMBDA(auto a, auto b) { return max(a, b); });
    return found == kUnseen ? 0 : found;
  }

  // In backward, a dropped exponential is marked by its sign.
  template <bool Backward>
  TR_INLINE void exponentiate(const Band<T>& band, int64_t row, int64_t from, int count,
                              int row_of_tile, Sums& sums) {
    T* const scores = band.scores + row * band.pitch + from;
    const T* const gradients = Backward ? band.by_weights + row * band.pitch + from : nullptr;
    const Lanes<T> zero = T(0), top = sums.top;
    Lanes<T> all = zero, kept = zero;
    for (int at = 0; at < count; at += kLanes) {
      const auto x = load(scores + at) - top;
      const auto parts = power(x);
      const auto scale = two_to(parts.rounded);
      const auto e = select(x < T(kIsFloat<T> ? -87 : -708), zero, fma(parts.excess, scale, scale));
      Column column{planes_, row_of_tile * count + at};
      const Mask<T> is_dropped = coin_.flip(column);
      all = all + e;
      if constexpr (Backward) kept = fma(select(is_dropped, zero, e), load(gradients + at), kept);
      store(scores + at, select(is_dropped, Backward ? -e : zero, e));
    }
    const auto add = [] TR_LAMBDA(auto a, auto b) { return a + b; };
    sums.all += fold(all, add);
    if (Backward) sums.kept += fold(kept, add);
  }

  void differentiate(const Band<T>& band, int64_t row, T factor, T mean) const {
    T *const scores = band.scores + row * band.pitch, *const gradients =
                                                          band.by_weights + row * band.pitch;
    for (int64_t at = 0; at < band.seen; at += kLanes) {
      const auto marked = load(scores + at), weights = max(Lanes<T>(T(0)), marked) * factor;
      store(scores + at, weights);
      store(gradients + at, fma(weights, load(gradients + at), abs(marked) * -mean));
    }
    if (const W::Matrix& mask = work_.part[W::kDmask]; mask.data) {
      T* const total = static_cast<T*>(mask.data) + offset(band, W::kDmask, row);
      for (int64_t i = 0; i < band.seen; ++i) total[i * mask.column] += gradients[i];
    }
  }

  const AttentionWork& work_;
  const Coin<double> coin_;
  Work stream_;  // only what says where a position lies
  Planes planes_{stream_};
};

}  // namespace torchrand::TR_TARGET
