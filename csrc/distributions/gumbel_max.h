// The Gumbel-max trick: scores whose highest in a row falls on each class in proportion to its
// weight, and whose order is a sample without replacement. A class with no weight scores -inf, and
// a bad one NaN or +inf.
#pragma once

#include "distributions/gumbel.h"

namespace torchrand::TR_TARGET {

// Each has a sieve, which says from cheap bounds that a class cannot reach the score to which it
// was last raised: rules_out(input) whatever the noise, and rules_out(input, word) from word 0 of
// the class's column. It never rules out a bad input or a tie, and its margins cover its own
// rounding.
template <int Params>
struct ArgmaxSampler : Sampler<double, Params, 1> {
  static constexpr bool kTakesArgmax = true;
  static constexpr int kWords = 1;
};

// At most 2^31 (1 - u), up to rounding, for the unit u that starts with this word.
TR_INLINE Lanes<float> gap_above(Words word) {
  return convert<float>(reinterpret<int32_t>((word ^ 0xFFFFFFFFu) >> 1));
}

// logit + temperature * Gumbel noise, halved so that the lowest double does not overflow.
struct LogitArgmax : ArgmaxSampler<1> {
  static constexpr char kName[] = "logit_argmax";
  Doubles temperature, floor_share;

  TR_INLINE static Mask<double> valid(auto& check, Doubles temperature) {
    return is_scale<float>(check, 0, temperature);
  }

  TR_INLINE LogitArgmax(const Format&, Doubles temperature)
      : temperature(temperature * 0.5),
        floor_share(select(temperature > 0.0, Doubles(0x1p-36), 0.0)) {}

  TR_INLINE Doubles sample(auto& column, Doubles logit) const {
    // Noise that a large logit would absorb is raised until it shows, or ties would go to class 0.
    const auto half = logit * 0.5,
               scale = max(min(abs(half), kLargest<double>) * floor_share, temperature);
    return fma(convert<double>(Gumbel<float>::standard(column)), scale, half);
  }

  struct Sieve {
    Lanes<float> temperature, bar = -HUGE_VALF;

    TR_INLINE void raise(Doubles score) {
      const auto whole = narrow<float>(score * 2.0);
      bar = fma(abs(whole), -0x1p-20f, whole) - 0x1p-100f;
    }

    // A unit is at most 1 - 2^-65, so the noise is below 65 log 2.
    TR_INLINE Mask<float> rules_out(Lanes<float> logit) const {
      return fma(temperature, 45.1f, logit) <= bar;
    }

    // The noise is below -log(1 - u). A float's bits, read as an integer, bound its logarithm.
    TR_INLINE Mask<float> rules_out(Lanes<float> logit, Words word) const {
      const auto bits = convert<float>(reinterpret<int32_t>(gap_above(word)));
      const auto noise = fma(bits, -0x1p-23f * kLog2<float>, (127 + 31) * kLog2<float> + 0.001f);
      return fma(temperature, noise, logit) <= bar;
    }
  };

  TR_INLINE Sieve sieve() const { return {convert<float>(temperature * 2.0) + 0x1p-100f}; }
};

// A number that rises with weight / noise. The quotient itself could overflow, so its exponent is
// put together in the bits, which are then halved to fit.
TR_APART Doubles any_score(Doubles weight, Doubles noise) {
  const auto subnormal = weight < kSmallestNormal<double>;
  const auto bits = reinterpret<uint64_t>(select(subnormal, weight * 0x1p64, weight));
  const auto exponent = bits & 0x7FF0000000000000u;
  const auto mantissa = reinterpret<double>(bits - exponent + reinterpret<uint64_t>(0x1p-900));
  const auto ratio = mantissa / noise;
  const auto sum = reinterpret<uint64_t>(select(subnormal, ratio * 0x1p-64, ratio)) + exponent;
  const auto score = select(weight == 0.0, Doubles(-kInfinity), reinterpret<double>(sum >> 1));
  return select(weight >= 0.0 && weight <= kLargest<double>, score, kInfinity);
}

// That score for exponential noise, which is shorter to reach where the quotient is a normal
// number.
template <class Noise>
TR_INLINE Doubles weight_score(auto& column, Doubles weight) {
  const auto noise = convert<double>(-log(draw_unit<Noise>(column)));
  const auto zero = weight == 0.0;
  if (TR_RARELY(any(!(zero || (weight > 0x1p-900 && weight < 0x1p900))))) {
    return any_score(weight, noise);
  }
  const auto sum = reinterpret<uint64_t>(weight / noise) + reinterpret<uint64_t>(0x1p-900);
  return select(zero, Doubles(-kInfinity), reinterpret<double>(sum >> 1));
}

struct WeightArgmax : ArgmaxSampler<0> {
  static constexpr char kName[] = "weight_argmax";

  TR_INLINE explicit WeightArgmax(const Format&) {}
  TR_INLINE Doubles sample(auto& column, Doubles weight) const {
    return weight_score<float>(column, weight);
  }

  // The noise is at least 1 - u, so a weight below that times the best quotient is beaten.
  struct Sieve {
    Lanes<float> bar = 0.0f;

    TR_INLINE void raise(Doubles score) {
      const auto quotient = reinterpret<double>((reinterpret<uint64_t>(score) << 1) -
                                                reinterpret<uint64_t>(0x1p-900));
      const auto usable = score > 0.0 && score < kInfinity && quotient > 0x1p-90;
      bar = convert<float>(select(usable, min(quotient, 0x1p126) * (0x1p-31 - 0x1p-49), 0.0));
    }

    TR_INLINE Mask<float> rules_out(Lanes<float> weight) const { return weight == 0.0f; }
    TR_INLINE Mask<float> rules_out(Lanes<float> weight, Words word) const {
      return weight >= 0.0f && weight <= bar * gap_above(word);
    }
  };

  TR_INLINE Sieve sieve() const { return {}; }
};

// All the scores of a row, with enough digits that they do not tie.
struct WeightScore : Sampler<double, 0, 1> {
  static constexpr char kName[] = "weight_score";

  TR_INLINE explicit WeightScore(const Format&) {}
  TR_INLINE Doubles sample(auto& column, Doubles weight) const {
    return weight_score<double>(column, weight);
  }
};

}  // namespace torchrand::TR_TARGET
