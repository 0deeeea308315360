// Binomial, in a time that does not grow with the count: BTRS from Hoermann, "The generation of
// binomial random variates", 1993. The rarer outcome is the one counted.
#pragma once

#include "distributions/counts.h"

namespace torchrand::TR_TARGET {

struct Binomial : Sampler<double, 2> {
  static constexpr char kName[] = "binomial";
  static constexpr bool kRejects = true;
  static constexpr int kWords = 3;

  Doubles n, largest;
  Mask<double> mirrored, small;
  Doubles none, odds;  // P(0), and p / (1 - p)
  Hat hat;
  Doubles mode;

  // log P(mode + j) - log P(mode), arranged so that nothing of the size of n cancels.
  template <class T>
  struct MassFunction {
    Lanes<T> per_success, per_failure, tilt, stirling;

    TR_INLINE Clearance<T> clearance(Doubles step, Doubles successes, Doubles failures,
                                     Doubles height) const {
      const auto j = convert<T>(step), k = convert<T>(successes), rest = convert<T>(failures);
      const auto first = (k + T(0.5)) * log_of_ratio(k + T(1), j, per_success);
      const auto second = (rest + T(0.5)) * log_of_ratio(rest + T(1), -j, per_failure);
      const auto errors = stirling - stirling_error(k + T(1)) - stirling_error(rest + T(1));
      const auto level = log(max(convert<T>(height), kSmallestNormal<T>));
      return {j * tilt - first - second + errors - level,
              abs(j) + abs(first) + abs(second) + abs(level)};
    }
  };
  MassFunction<double> exact;
  MassFunction<float> rough;

  TR_INLINE static Mask<double> valid(auto& check, Doubles count, Doubles prob) {
    return check(0, "be a whole number from 0 to 2**53",
                 count >= 0.0 && count <= 0x1p53 && floor(count) == count) &&
           check(0, "be in the range of {dtype}", count <= check.format.largest) &&
           is_probability(check, 1, prob);
  }

  TR_INLINE Binomial(const Format& format, Doubles count, Doubles prob)
      : n(count), largest(format.at_most(count)), mirrored(prob > 0.5) {
    const auto p = min(prob, 1.0 - prob), q = 1.0 - p;
    small = n * p < kRejectionMean;
    odds = p / q;
    none = 0.0;
    if (any(small)) none = exp(n * log1p(-p));

    const auto sd = sqrt(n * p * q), b = fma(sd, 2.53, 1.15);
    mode = floor(fma(n, p, p));
    hat = {fma(b, 0.0248, fma(p, 0.01, -0.0873)), b, fma(n, p, -mode) + 0.5, (2.83 + 5.1 / b) * sd};
    const auto successes = mode + 1.0, failures = n - mode + 1.0;
    exact = {1.0 / successes, 1.0 / failures, log(failures / successes * odds),
             stirling_error(successes) + stirling_error(failures)};
    rough = {convert<float>(exact.per_success), convert<float>(exact.per_failure),
             convert<float>(exact.tilt), convert<float>(exact.stirling)};
  }

  TR_INLINE Attempt<double> sample(auto& column) const {
    Attempt<double> k{0.0, small};
    if (any(!small)) {
      const auto proposal = hat.propose(column);
      const auto j = clamp(proposal.offset, -mode, n - mode);
      const auto count = mode + j;
      const auto clearance = [&] TR_LAMBDA(const auto& mass) {
        return mass.clearance(j, count, n - count, proposal.height);
      };
      k = {count,
           is_under(j == proposal.offset, clearance(rough), [&] { return clearance(exact); })};
    }
    if (any(small)) {
      k = either(small, search_count(column, small, none, (n + 1.0) * odds, odds, n), k);
    }
    return {min(select(mirrored, n - k.value, k.value), largest), k.accepted};
  }
};

}  // namespace torchrand::TR_TARGET
