// A normal conditioned on [a, b], by inverting the distribution function.
//
// Usually that is mean + std * probit(...). But when the interval lies to one side of the mean, and
// is far from it or narrow, that sum would cancel and the masses underflow. There the distance
// from the nearer bound is solved for, in logarithms and in double.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

template <class T>
struct TruncNormal : Sampler<T, 4> {
  static constexpr char kName[] = "trunc_normal";
  Bounds<T> support;
  Lanes<T> location, scale;
  Lanes<T> mass_below, mass, mass_above, middle;  // middle = mass_below - mass_above

  Mask<double> aside;
  Doubles bound, step;  // the nearer bound, and std signed to point away from the mean
  Doubles gap, hazard;  // from the mean to that bound, in stds; and 1 / mills_ratio(gap)
  Doubles kept, cut;    // the shares of the tail past that bound that are inside and outside

  TR_INLINE static Mask<double> valid(auto& check, Doubles mean, Doubles std, Doubles a,
                                      Doubles b) {
    const Format& format = check.format;
    return is_finite<T>(check, 0, mean) && is_scale<T>(check, 1, std) &&
           check(2, "be a number", a == a) && check(3, "be a number", b == b) &&
           check(2, "not exceed {3}", a <= b) &&
           check(2, "leave a {dtype} value between it and {3}",
                 a <= format.largest && b >= format.lowest && (a == b || format.at_least(a) <= b));
  }

  TR_INLINE TruncNormal(const Format& format, Doubles mean, Doubles std, Doubles a, Doubles b)
      : support(a, b, format.at_least(a), format.at_most(b)) {
    // Past this the density is flat to 2^-60, and a larger std would only underflow the masses.
    std = min(std, max(abs(a - mean), abs(b - mean)) * 0x1p30);
    const auto spread = std > 0.0;
    const auto alpha = select(spread, (a - mean) / std, -1.0);
    const auto beta = select(spread, (b - mean) / std, 1.0);
    const auto left = normal_masses(-alpha), right = normal_masses(beta);
    location = convert<T>(mean);
    scale = convert<T>(std);
    const auto width = (b - a) / std, nearer = max(alpha, -beta);
    mass_below = convert<T>(select(alpha < 0.0, left.tail, 1.0 - left.tail));
    mass_above = convert<T>(select(beta > 0.0, right.tail, 1.0 - right.tail));
    middle = convert<T>((right.within - left.within) * 0.5);
    mass = convert<T>(
        select(nearer > 0.5, abs(left.tail - right.tail), (right.within + left.within) * 0.5));

    aside = nearer > 5.0 || (nearer > 0.0 && width < 0.0625);
    bound = step = gap = hazard = kept = cut = 1.0;
    if (any(aside)) {
      bound = select(alpha > 0.0, a, b);
      step = select(alpha > 0.0, std, -std);
      gap = clamp(nearer, 0.0, 1e150);
      hazard = 1.0 / mills_ratio(gap);
      const auto depth = depth_at(clamp(width, 0.0, 1e3));
      kept = -expm1(-depth);
      cut = exp(-depth);
    }
  }

  // Within this distance of the bound the depth's Taylor series is the more exact.
  static constexpr double kClose = 1e-5;
  TR_INLINE Doubles curvature() const { return clamp(hazard * (hazard - gap), 0.0, 1.0); }

  // -log P(Z > gap + t | Z > gap), whose derivative is 1 / mills_ratio(gap + t).
  TR_INLINE Doubles depth_at(Doubles t) const {
    const auto exact = t * fma(t, 0.5, gap) - log(mills_ratio(gap + t) * hazard);
    return select(t < kClose, t * fma(t * 0.5, curvature(), hazard), exact);
  }

  TR_OUTLINE Doubles from_bound(Doubles u, Doubles complement) const {
    const auto inner = select(step > 0.0, u, complement), outer = select(step > 0.0, complement, u);
    const auto share = inner * kept;
    const auto depth = -select(share < 0.5, log1p(-share), log(fma(outer, kept, cut)));
    const auto linear = depth / hazard;
    auto t = 2.0 * linear / (1.0 + sqrt(fma(2.0 * curvature(), linear / hazard, 1.0)));
    for (int i = 0; i < (kIsFloat<T> ? 2 : 3); ++i) {
      t = fma(depth - depth_at(t), mills_ratio(gap + t), t);
    }
    return fma(t, step, bound);
  }

  TR_INLINE Lanes<T> sample(auto& column) const {
    const auto unit = draw_unit<T>(column);
    const auto u = unit.value(), complement = unit.complement();
    const auto tail = min(fma(u, mass, mass_below), fma(complement, mass, mass_above));
    auto x = fma(probit(fma(unit.centre, mass, middle), tail), scale, location);
    if (TR_RARELY(any(aside))) {
      x = select(aside, narrow<T>(from_bound(convert<double>(u), convert<double>(complement))), x);
    }
    return support.keep(x);
  }
};

}  // namespace torchrand::TR_TARGET
