// Poisson, in a time that does not grow with the rate: PTRS from Hoermann, "The transformed
// rejection method for generating Poisson random variables", 1993. Counts are held as distances
// from the rate's floor, since above 2^53 a double would skip the odd ones.
#pragma once

#include "distributions/counts.h"

namespace torchrand::TR_TARGET {

struct Poisson : Sampler<int64_t, 1> {
  static constexpr char kName[] = "poisson";
  static constexpr bool kRejects = true;
  static constexpr int kWords = 3;

  Doubles rate, whole, room, none;  // room is how far above `whole` the dtype reaches
  Lanes<int64_t> origin;
  Mask<double> small;
  Hat hat;
  Doubles reciprocal, excess;

  TR_INLINE static Mask<double> valid(auto& check, Doubles rate) {
    return check(0, "be in [0, 1e16]", rate >= 0.0 && rate <= 1e16) &&
           check(0, "be in the range of {dtype}", rate <= check.format.largest);
  }

  TR_INLINE Poisson(const Format& format, Doubles rate)
      : rate(rate),
        whole(floor(rate)),
        room(format.largest - whole),
        none(0.0),
        origin(convert<int64_t>(whole) - reinterpret<int64_t>(kRounder<double>)),
        small(rate < kRejectionMean) {
    if (any(small)) none = exp(-min(rate, kRejectionMean));
    const auto b = fma(sqrt(rate), 2.53, 0.931);
    // The paper's hat dips under the mass function by up to 0.6% for some rates, so this one is 1%
    // taller.
    hat = {fma(b, 0.02483, -0.059), b, rate - whole + 0.43, 1.01 * (1.1239 + 1.1328 / (b - 3.4))};
    reciprocal = 1.0 / max(rate, 1.0);
    excess = 1.0 - (rate - whole);
  }

  // Stirling's formula at k + 1, arranged so that nothing of the size of the rate cancels.
  template <class T>
  TR_INLINE Clearance<T> clearance(Doubles count, Doubles past_rate, Doubles height) const {
    const auto k = convert<T>(count), gap = convert<T>(past_rate), next = k + T(1);
    const auto term = k * log_of_ratio(next, gap, convert<T>(reciprocal));
    const auto scaled = convert<T>(height) * sqrt(next * T(6.283185307179586477));
    const auto level = log(max(scaled, kSmallestNormal<T>));
    return {gap - term - stirling_error(next) - level, abs(gap) + abs(term) + abs(level)};
  }

  TR_INLINE Attempt<int64_t> sample(auto& column) const {
    Attempt<double> j{0.0, small};
    if (any(!small)) {
      const auto proposal = hat.propose(column);
      j.value = clamp(proposal.offset, -whole, 0x1p40);
      const auto k = whole + j.value, gap = j.value + excess;
      j.accepted = is_under(j.value == proposal.offset, clearance<float>(k, gap, proposal.height),
                            [&] { return clearance<double>(k, gap, proposal.height); });
    }
    if (any(small)) {
      const auto found = search_count(column, small, none, rate, 0.0, 64.0);
      j = either(small, {found.value - whole, found.accepted}, j);
    }
    return {origin + reinterpret<int64_t>(min(j.value, room) + kRounder<double>), j.accepted};
  }
};

}  // namespace torchrand::TR_TARGET
