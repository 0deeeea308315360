// Beta, as x / (x + y) for two gammas. The larger boost is divided out, so that the two never
// underflow together.
#pragma once

#include "distributions/gamma.h"

namespace torchrand::TR_TARGET {

template <class T>
struct GammaPair {
  StandardGamma<T> first, second;

  struct Draws {
    GammaDraw<T> x, y;
  };
  TR_OUTLINE Draws draw(auto& column) const {
    return {first.draw(column), second.draw(column, StandardGamma<T>::kSpan)};
  }
};

template <class T>
struct Beta : GammaSampler<T, 2, 2> {
  static constexpr char kName[] = "beta";
  GammaPair<T> pair;
  Support<T> support;

  TR_INLINE static Mask<double> valid(auto& check, Doubles a, Doubles b) {
    return is_concentration(check, 0, a) && is_concentration(check, 1, b);
  }

  TR_INLINE Beta(const Format& format, Doubles a, Doubles b)
      : pair{StandardGamma<T>(a), StandardGamma<T>(b)},
        support(gamma_support<T>(format, 1 - format.epsilon / 2)) {}

  TR_INLINE Attempt<T> sample(auto& column) const {
    const auto [x, y] = pair.draw(column);
    const auto lead = x.boost - y.boost, factor = exp(-abs(lead));
    const auto a = select(lead < T(0), x.base * factor, x.base);
    const auto b = select(lead > T(0), y.base * factor, y.base);
    const auto smaller = min(a, b) / (a + b);  // which rounds once, also near 1
    return {support.keep(select(a < b, smaller, T(1) - smaller)), x.accepted && y.accepted};
  }
};

// The logarithm of the first or second gamma of that beta, for its gradients.
template <class T>
struct BetaPart : GammaSampler<T, 3, 2> {
  static constexpr char kName[] = "_beta_part";
  GammaPair<T> pair;
  Mask<T> first;

  TR_INLINE static Mask<double> valid(auto& check, Doubles a, Doubles b, Doubles) {
    return Beta<T>::valid(check, a, b);
  }

  TR_INLINE BetaPart(const Format&, Doubles a, Doubles b, Doubles part)
      : pair{StandardGamma<T>(a), StandardGamma<T>(b)}, first(part == 0.0) {}

  TR_INLINE Attempt<T> sample(auto& column) const {
    const auto [x, y] = pair.draw(column);
    return {select(first, x.logarithm(), y.logarithm()), x.accepted && y.accepted};
  }
};

}  // namespace torchrand::TR_TARGET
