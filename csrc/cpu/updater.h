// One thread's pass over the tiles of one tensor of an update. A tile stays in the L1 cache through
// all its terms, its step and its rounding.
#pragma once

#include "core/float_mode.h"
#include "core/update.h"
#include "cpu/planes.h"

namespace torchrand::TR_TARGET {

template <class U>
class Updater {
 public:
  Updater(const ListNumbers& shared, const TensorUpdate& tensor)
      : shared_(shared), own_(tensor.own), work_(tensor.work), update_(shared, tensor.own) {}

  void run(const Tile& tile) {
    count_ = tile.size();
    for (int k = 0; k < U::kReads; ++k) {
      to_[k] = U::writes(k) ? in_place(tile, written_operand(k)) : nullptr;
      if (!to_[k]) to_[k] = buffer_[k];
      if ((from_[k] = in_place(tile, kInput + k))) continue;
      read_tile(work_, tile, kInput + k, kDTypeOf<T>, buffer_[k]);
      from_[k] = buffer_[k];
    }
    if constexpr (HasTerms<U>) {
      for (int64_t i = 0; i < shared_.terms; ++i) {
        expect_next(tile, i, shared_.terms);
        apply(typename U::Term(shared_.scales[i]), own_.term_keys[i], tile, 0);
      }
    }
    if (!HasTerms<U> || shared_.terms == 0) step();
    for (int k = 0, turn = 0; k < U::kReads; ++k) {
      if (!U::writes(k) || to_[k] != buffer_[k]) continue;
      const int operand = written_operand(k);
      if constexpr (kIsFloat<T>) {
        if (rounds_randomly(shared_, work_.dtype[operand])) {
          if (!HasTerms<U>) expect_next(tile, turn++, U::kReads - 1);
          const typename U::Rounding rounding(format_of(work_.dtype[operand]));
          apply(rounding, update_.rounding_key(k), tile, k);
        }
      }
      write_tile(work_, tile, kDTypeOf<T>, buffer_[k], operand);
    }
  }

 private:
  using T = typename U::Value;

  // The operand's own memory if the lanes can work on it, else null.
  T* in_place(const Tile& tile, int operand) const {
    const bool fits = work_.dtype[operand] == kDTypeOf<T> && count_ % kLanes == 0;
    return fits && tile.is_dense(operand) ? reinterpret_cast<T*>(address_of(work_, tile, operand))
                                          : nullptr;
  }

  // Has one of several passes ask for its share of the next tile, while Philox keeps the core busy.
  void expect_next(const Tile& tile, int64_t pass, int64_t passes) {
    planes_.upcoming.clear();
    for (int k = 0; k < U::kReads; ++k) {
      if (k % passes != pass || !tile.is_dense(kInput + k)) continue;
      const int bytes = count_ * size_of(work_.dtype[kInput + k]);
      planes_.upcoming.ranges[planes_.upcoming.count++] = {
          address_of(work_, tile, kInput + k) + bytes, bytes};
    }
  }

  template <class S>
  void apply(const S sampler, Key key, const Tile& tile, int k) {
    work_.key = key;
    planes_.start(tile);
    const T* const from = from_[k];
    T* const to = to_[k];
    for (int at = 0, count = count_; at < count; at += kLanes) {
      Column column{planes_, at};
      store(to + at, sampler.sample(column, load(from + at)));
    }
    from_[k] = to;
  }

  void step() {
    const U update = update_;  // which no store can alias
    for (int at = 0, count = count_; at < count; at += kLanes) {
      Lanes<T> x[U::kReads];
      TR_UNROLL
      for (int k = 0; k < U::kReads; ++k) x[k] = load(from_[k] + at);
      update.step(x);
      TR_UNROLL
      for (int k = 0; k < U::kReads; ++k) {
        if (U::writes(k)) store(to_[k] + at, x[k]);
      }
    }
    for (int k = 0; k < U::kReads; ++k) from_[k] = to_[k];
  }

  const FloatMode mode_;
  const ListNumbers& shared_;
  const TensorNumbers& own_;
  Work work_;  // whose key changes from pass to pass
  const U update_;
  Planes planes_{work_};
  int count_;
  const T* from_[U::kReads];  // where each value is now
  T* to_[U::kReads];          // and where it is computed
  alignas(64) T buffer_[U::kReads][kTile];
};

}  // namespace torchrand::TR_TARGET
