// One thread's pass over the tiles of one tensor of an update. A tile stays in the L1 cache through
// all its terms, its step and its rounding.
#pragma once

#include "core/float_mode.h"
#include "core/update.h"
#include "cpu/planes.h"
#include "distributions/rounding.h"

namespace torchrand::TR_TARGET {

template <class U>
class Updater {
 public:
  Updater(const ListNumbers& shared, const TensorUpdate& tensor)
      : shared_(shared), own_(tensor.own), work_(tensor.work), update_(shared, tensor.own) {}

  void run(const Tile& tile) {
    count_ = tile.size();
    if constexpr (kIsFloat<T> && !HasTerms<U>) {
      if (shared_.is_stochastic && run_in_registers(tile)) return;
    }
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

  T* in_place(const Tile& tile, int operand) const {
    return reinterpret_cast<T*>(lanes_of(work_, tile, operand, kDTypeOf<T>));
  }

  struct Coins {
    const uint16_t* from;
    TR_INLINE Lanes<uint32_t> halfword() const { return load_halfwords(from); }
  };

  // If every operand is dense bfloat16, widens, steps, rounds and stores it in one loop.
  bool run_in_registers(const Tile& tile) {
    const BFloat16* from[U::kReads];
    BFloat16* to[U::kReads];
    for (int k = 0; k < U::kReads; ++k) {
      const auto memory = [&](int operand) {
        return reinterpret_cast<BFloat16*>(lanes_of(work_, tile, operand, DType::kBFloat16));
      };
      if (!(from[k] = memory(kInput + k)) || !(to[k] = memory(written_operand(k)))) return false;
    }
    // The first value's coins are made during the loop, and the others' before it.
    for (int k = 1, turn = 0; k < U::kReads; ++k) {
      if (!U::writes(k)) continue;
      expect_next(tile, turn++, U::kReads - 2);
      work_.key = update_.rounding_key(k);
      planes_.start(tile);
      memcpy(coins_[k], planes_.halfwords(), count_ * sizeof(Halfword));
    }
    planes_.upcoming.clear();
    work_.key = update_.rounding_key(0);
    planes_.start(tile);
    const U update = update_;  // which no store can alias
    const RoundToBFloat16 rounding(format_of(DType::kBFloat16));
    planes_.template in_step<Halfword>([&] TR_LAMBDA(int at, const Halfword* first) {
      Lanes<T> x[U::kReads];
      TR_UNROLL
      for (int k = 0; k < U::kReads; ++k) x[k] = load_stored(from[k] + at);
      update.step(x);
      TR_UNROLL
      for (int k = 0; k < U::kReads; ++k) {
        if (!U::writes(k)) continue;
        Coins coins{(k ? coins_[k] : reinterpret_cast<const uint16_t*>(first)) + at};
        store_halfwords(&to[k][at].bits, reinterpret<uint32_t>(rounding.sample(coins, x[k])) >> 16);
      }
    });
    return true;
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
  alignas(64) uint16_t coins_[U::kReads][kTile];
};

}  // namespace torchrand::TR_TARGET
