// Gamma, from Marsaglia and Tsang, "A simple method for generating gamma variables", 2000. Below a
// concentration of 1 it is a draw for concentration + 1, times u^(1 / concentration).
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

TR_INLINE Mask<double> is_concentration(auto& check, int parameter, Doubles x) {
  return check(parameter, "be in [1e-30, 1e30]", x >= 1e-30 && x <= 1e30);
}

// Small concentrations often give the least value, and the logarithm of a subnormal has no finite
// derivative: the least is a normal number.
template <class T>
TR_INLINE Support<T> gamma_support(const Format& format, double largest) {
  return {T(max(format.tiny, double(kSmallestNormal<T>))), T(largest)};
}

// base * exp(boost), kept apart because the product underflows for small concentrations.
template <class T>
struct GammaDraw {
  Lanes<T> base, boost;
  Mask<T> accepted;

  TR_INLINE Lanes<T> logarithm() const { return log(base) + boost; }
};

template <class T>
struct StandardGamma {
  static constexpr int kSpan = 3 * kUnitWords<T>;  // words: the normal's, the test's, the boost's
  Lanes<T> d, c, power;

  TR_INLINE explicit StandardGamma(Doubles concentration) {
    const auto small = concentration < 1.0;
    d = convert<T>(concentration + select(small, Doubles(2.0 / 3), -1.0 / 3));
    c = T(1) / sqrt(d * T(9));
    power = T(0);
    if (any(small)) power = select(small, T(1) / convert<T>(concentration), power);
  }

  template <class Column>
  TR_INLINE GammaDraw<T> draw(Column& column, int j = 0) const {
    const auto raw = c * draw_normal<T>(column, j), y = max(raw, T(-0.99999994));
    const auto root = y + T(1), square = y * y;
    const auto base =
        select(y < T(-0.25), d * root * root * root, fma(d * y, fma(y, y + T(3), T(3)), d));

    // The paper's test is log u < 3 d h, where h is log(1 + y) without its first three terms.
    // Those would cancel for the small y of a large concentration.
    const auto series =
        square * square * fma(y, fma(y, fma(y, T(1.0 / 7), T(-1.0 / 6)), T(0.2)), T(-0.25));
    const auto direct = log1p(y) - fma(square, fma(y, T(1.0 / 3), T(-0.5)), y);
    const auto h = select(abs(y) < T(kIsFloat<T> ? 0x1p-4 : 0x1p-10), series, direct);
    const auto accepted = raw == y && log(draw_unit<T>(column, j + kUnitWords<T>)) < d * T(3) * h;

    Lanes<T> boost = T(0);
    if (any(power > T(0)))
      boost = fma(log(draw_unit<T>(column, j + 2 * kUnitWords<T>)), power, boost);
    return {base, boost, accepted};
  }
};

template <class T, int Params, int Draws>
struct GammaSampler : Sampler<T, Params> {
  static constexpr bool kRejects = true;
  static constexpr int kWords = Draws * StandardGamma<T>::kSpan - kUnitWords<T>;
};

template <class T>
struct Gamma : GammaSampler<T, 2, 1> {
  static constexpr char kName[] = "gamma";
  StandardGamma<T> standard;
  Lanes<T> scale;
  Support<T> support;

  TR_INLINE static Mask<double> valid(auto& check, Doubles concentration, Doubles rate) {
    return is_concentration(check, 0, concentration) && is_rate<T>(check, 1, rate);
  }

  TR_INLINE Gamma(const Format& format, Doubles concentration, Doubles rate)
      : standard(concentration),
        scale(convert<T>(1.0 / rate)),
        support(gamma_support<T>(format, format.largest)) {}

  TR_INLINE Attempt<T> sample(auto& column) const {
    const auto g = standard.draw(column);
    Lanes<T> half = T(1);  // of the boost, so that a large scale can still rescue a tiny draw
    if (any(g.boost < T(0))) half = exp(g.boost * T(0.5));
    return {support.keep((g.base * half) * (scale * half)), g.accepted};
  }
};

// The logarithm of a standard gamma, which does not underflow: Dirichlet is made of it.
struct LogGamma : GammaSampler<double, 1, 1> {
  static constexpr char kName[] = "_log_gamma";
  StandardGamma<double> standard;

  TR_INLINE static Mask<double> valid(auto& check, Doubles a) {
    return is_concentration(check, 0, a);
  }
  TR_INLINE LogGamma(const Format&, Doubles concentration) : standard(concentration) {}

  TR_INLINE Attempt<double> sample(auto& column) const {
    const auto g = standard.draw(column);
    return {g.logarithm(), g.accepted};
  }
};

}  // namespace torchrand::TR_TARGET
