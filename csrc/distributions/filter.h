// Top-k, top-p and min-p: the least logit that a row keeps. It draws nothing.
//
// The first two are found by radix selection on the logits' bits. A class's mass is an integer, so
// no sum depends on its order, and every driver finds the same logit.
//
// A driver's `row` has `classes`, the `lowest` and `highest` order of those that are not -inf, and:
//
//   leading               an order that kLeaders classes reach, or else that of -inf
//   tally(bins, amount)   sums amount(logit) over the classes of each bin
//   total()               the sum of all those bins
//   reach(goal)           the first bin at which their running sum reaches the goal, from which it
//                         takes the sum of the bins before that one
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

// Between a float's bits and an integer that sorts as the float does, in either direction.
template <class T>
TR_INLINE auto flip_negative(auto bits) {
  return bits ^ ((bits >> (8 * sizeof(T) - 1)) & Signed<T>(~Unsigned<T>{0} >> 1));
}
template <class T>
TR_INLINE auto order_of(auto logits) {
  return flip_negative<T>(reinterpret<Signed<T>>(logits + T(0)));  // the two zeros are equal
}
template <class T>
TR_INLINE T logit_of(Signed<T> order) {
  return reinterpret<T>(flip_negative<T>(order));
}

TR_INLINE int bit_length(uint64_t x) {
  int length = 0;
  for (; x; x >>= 1) ++length;
  return length;
}

constexpr int kMostBins = 2048;

TR_INLINE constexpr int bins_for(int64_t classes) {
  return classes < 256 ? 64 : classes < 4 * kMostBins ? int(classes / 4) : kMostBins;
}

// Equal parts of the orders from `low` to `high`. The highest part is bin 0.
template <class T>
struct Bins {
  using U = Unsigned<T>;
  Signed<T> low, high;
  int shift;

  TR_INLINE Bins(Signed<T> low, Signed<T> high, int most)
      : low(low), high(high), shift(bit_length((U(high) - U(low)) / U(most))) {}

  TR_INLINE int count() const { return int((U(high) - U(low)) >> shift) + 1; }
  TR_INLINE auto holds(auto orders) const { return orders >= low && orders <= high; }
  TR_INLINE auto bin_of(auto orders) const { return (U(high) - reinterpret<U>(orders)) >> shift; }

  // The parts of one bin.
  TR_INLINE Bins within(int bin, int most) const {
    const U top = U(high) - (U(bin) << shift), depth = min((U{1} << shift) - 1, top - U(low));
    return {Signed<T>(top - depth), Signed<T>(top), most};
  }
};

template <class T>
struct Filter : Sampler<T, 4, 1> {
  static constexpr char kName[] = "filter";
  static constexpr bool kFilters = true;
  using Order = Signed<T>;
  double coldness, top_k, top_p;
  double depth;  // how far below the highest logit min_p reaches

  TR_INLINE static Mask<double> valid(auto& check, Doubles temperature, Doubles top_k,
                                      Doubles top_p, Doubles min_p) {
    return is_scale<float>(check, 0, temperature) &&
           check(1, "be a count", top_k >= 0.0 && top_k == floor(top_k)) &&
           is_probability(check, 2, top_p) && is_probability(check, 3, min_p);
  }

  TR_INLINE Filter(const Format&, Doubles temperature, Doubles top_k, Doubles top_p, Doubles min_p)
      : coldness(first_lane<double>(1.0 / max(temperature, kSmallestNormal<double>))),
        top_k(first_lane<double>(top_k)),
        top_p(first_lane<double>(top_p)),
        depth(first_lane<double>(select(
            min_p > 0.0, -log(max(min_p, kSmallestNormal<double>)) * temperature, kInfinity))) {}

  // A row with NaN, +inf or nothing finite keeps all its classes, and is refused where it is used.
  TR_INLINE T least_kept(auto& row) const {
    const T lowest = logit_of<T>(row.lowest), highest = logit_of<T>(row.highest);
    if (!(lowest >= -kLargest<T> && highest <= kLargest<T> && lowest <= highest)) {
      return T(-kInfinity);
    }
    Order least = row.lowest;
    if (top_k > 0 && top_k < double(row.classes)) {
      const auto one = [] TR_LAMBDA(Lanes<T>) { return Lanes<uint64_t>(1); };
      if (top_k <= row.kLeaders) least = max(least, row.leading);
      least = search(row, least, one, [&](uint64_t) { return uint64_t(top_k); });
    }
    if (top_p < 1) {
      const double scale = double(int64_t{1} << min(62 - bit_length(row.classes - 1), 51));
      const auto mass = [&] TR_LAMBDA(Lanes<T> logit) {
        const auto exponent = max((convert<double>(logit) - double(highest)) * coldness, -50.0);
        const auto rounded = fma(usual_exp<double>(exponent), scale, 0x1p52);
        return reinterpret<uint64_t>(rounded) - reinterpret<uint64_t>(0x1p52);
      };
      const auto share = [&](uint64_t total) { return uint64_t(-floor(-top_p * double(total))); };
      least = search(row, least, mass, share);
    }
    const double reached = max(double(highest) - depth, double(lowest));
    return logit_of<T>(max(least, order_of<T>(T(reached)) + (double(T(reached)) < reached)));
  }

 private:
  // The highest order from `low` on at which the amounts, summed from the top, reach their goal.
  TR_INLINE static Order search(auto& row, Order low, auto amount, auto goal_of) {
    const int most = bins_for(row.classes);
    Bins<T> bins(low, row.highest, most);
    for (uint64_t goal = 0; bins.low < bins.high; bins = bins.within(row.reach(goal), most)) {
      row.tally(bins, amount);
      if (goal == 0) {
        const uint64_t total = row.total();
        goal = min(max(goal_of(total), 1), total);
      }
    }
    return bins.high;
  }
};

}  // namespace torchrand::TR_TARGET
