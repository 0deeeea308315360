// Stochastic rounding: away from zero with probability exactly the fraction of the way there. The
// result is a value of the output's dtype, so storing it is exact. Finite values saturate.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

template <class T>
TR_INLINE Lanes<T> round_randomly(const Format& format, auto& column, Lanes<T> x) {
  const auto size = min(abs(x), T(format.largest)), step = format.spacing(size);
  const auto steps = format.in_steps(size), whole = floor(steps);
  const auto rounded = select(Coin<T>(steps - whole).flip(column), whole + T(1), whole) * step;
  return select(abs(x) <= kLargest<T>, with_sign_of(x, rounded), x);
}

template <class T>
struct StochasticRound : CoinSampler<T, 0, 1> {
  static constexpr char kName[] = "stochastic_round";
  Format format;

  TR_INLINE static Mask<double> valid(auto& check) {
    return check(
        0, "be a narrower floating dtype",
        Mask<double>(check.format.epsilon > 0 && check.format.largest <= double(kLargest<T>)));
  }
  TR_INLINE explicit StochasticRound(const Format& format) : format(format) {}

  TR_INLINE Lanes<T> sample(auto& column, Lanes<T> input) const {
    return round_randomly<T>(format, column, input);
  }
};

// What StochasticRound gives for bfloat16, where the 16 bits that are dropped are the coin's
// probability. The coin's complement is added to them, and carries if the coin wins.
struct RoundToBFloat16 : CoinSampler<float, 0, 1> {
  TR_INLINE explicit RoundToBFloat16(const Format&) {}

  TR_INLINE Lanes<float> sample(auto& column, Lanes<float> x) const {
    const Words coin = select(abs(x) < 0x1.FEp127f, column.halfword() ^ 0xFFFFu, Words(0));
    return reinterpret<float>((reinterpret<uint32_t>(x) + coin) & 0xFFFF0000u);
  }
};

// StochasticRound by integer arithmetic on a double's bits, for GPUs that are slow at float64. The
// coin's complement is added below the last digit that is kept, and carries if the coin wins.
struct BitRounding {
  uint64_t kept;          // the digits that the format has
  uint64_t digit;         // the last of the 16 digits below those, or 0 if the format is float64
  uint32_t least, range;  // of the high words of the format's normal numbers

  TR_INLINE explicit BitRounding(const Format& format)
      : kept(-uint64_t(format.epsilon * 0x1p52)),
        digit(-kept >> 16),
        least(uint32_t(reinterpret<uint64_t>(format.smallest_normal) >> 32)),
        range(uint32_t(reinterpret<uint64_t>(format.largest) >> 32) - least) {}

  // It leaves to round_randomly a tie, and any number but 0 that is not a normal one.
  TR_INLINE double round(Speculative auto& column, double x) const {
    const uint64_t bits = reinterpret<uint64_t>(x),
                   sum = bits + (column.halfword() ^ 0xFFFF) * digit;
    const uint32_t high = uint32_t(bits >> 32) & 0x7FFFFFFF;
    const bool is_tie = (digit != 0) & ((~sum & digit * 0xFFFF) == 0);
    column.is_spoilt |= is_tie | ((high - least >= range) & ((high | uint32_t(bits)) != 0));
    return reinterpret<double>(sum & kept);
  }
};

// The sum is taken in double, or a small update would be lost before it could be rounded.
struct StochasticAdd : CoinSampler<double, 1, 2> {
  static constexpr char kName[] = "stochastic_add";
  Format format;
  BitRounding by_bits;
  Doubles alpha;

  TR_INLINE static Mask<double> valid(auto& check, Doubles alpha) {
    return is_finite<double>(check, 0, alpha) && Mask<double>(check.format.epsilon > 0);
  }
  TR_INLINE StochasticAdd(const Format& format, Doubles alpha)
      : format(format), by_bits(format), alpha(alpha) {}

  template <class Column>
  TR_INLINE Doubles sample(Column& column, Doubles input, Doubles other) const {
    const auto sum = fma(other, alpha, input);
    if constexpr (Speculative<Column>) return by_bits.round(column, sum);
    else return round_randomly<double>(format, column, sum);
  }
};

}  // namespace torchrand::TR_TARGET
