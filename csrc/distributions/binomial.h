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
  Doubles mode, per_success, per_failure, tilt, stirling;

  TR_INLINE static Mask<double> valid(const Format& format, Doubles count, Doubles prob) {
    return count >= 0.0 && count <= min(format.largest, 0x1p53) && floor(count) == count &&
           is_probability(prob);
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
    per_success = 1.0 / successes;
    per_failure = 1.0 / failures;
    tilt = log(failures * per_success * odds);
    stirling = stirling_error(successes) + stirling_error(failures);
  }

  // log P(mode + j) - log P(mode), arranged so that nothing of the size of n cancels.
  TR_INLINE Doubles log_ratio(Doubles j) const {
    const auto k = mode + j, rest = n - k;
    return j * tilt - (k + 0.5) * log1p(j * per_success) - (rest + 0.5) * log1p(-j * per_failure) +
           (stirling - stirling_error(k + 1.0) - stirling_error(rest + 1.0));
  }

  TR_INLINE Attempt<double> sample(auto& column) const {
    Attempt<double> k{0.0, small};
    if (any(!small)) {
      const auto proposal = hat.propose(column);
      const auto j = clamp(proposal.offset, -mode, n - mode);
      k = {mode + j, j == proposal.offset && log(proposal.height) <= log_ratio(j)};
    }
    if (any(small)) {
      k = either(small, search_count(column, small, none, (n + 1.0) * odds, odds, n), k);
    }
    return {min(select(mirrored, n - k.value, k.value), largest), k.accepted};
  }
};

}  // namespace torchrand::TR_TARGET
