// A uniform integer in [low, high): low + floor(u (high - low)), where u has the digits of words 0
// to 3. The bias is below 2^-64. A word is looked at only where it could still carry into the
// result, as in Canon's method for Swift, 2021.
#pragma once

#include "core/sampler.h"

namespace torchrand::TR_TARGET {

struct RandInt : Sampler<int64_t, 2> {
  static constexpr char kName[] = "randint";
  static constexpr bool kSpeculative = true;
  static constexpr int kWords = 1;
  using Param = int64_t;
  using Wide = Lanes<uint64_t>;
  Wide low, last;  // `last` is the range less 1, which fits even for the range 2^64

  // A `high` of -2^63 stands for 2^63.
  TR_INLINE static Mask<double> valid(auto& check, Lanes<int64_t> low, Lanes<int64_t> high) {
    const Format& format = check.format;
    const double exact = format.epsilon > 0 ? 2 / format.epsilon : kInfinity;
    const double most = min(format.largest, exact);
    const auto last = reinterpret<int64_t>(reinterpret<uint64_t>(high) - 1);
    return check(0, "be less than {1}", low <= last) &&
           check(0, "be at least {least} for {dtype}",
                 low >= int64_t(max(format.lowest, -exact))) &&
           check(1, "be at most {end} for {dtype}",
                 last <= (most > 1e18 ? INT64_MAX : int64_t(most)));
  }

  TR_INLINE RandInt(const Format&, Lanes<int64_t> low, Lanes<int64_t> high)
      : low(reinterpret<uint64_t>(low)), last(reinterpret<uint64_t>(high) - this->low - 1) {}

  // (word * range + carry) / 2^32 and its remainder, for a carry less than the range.
  struct Step {
    Wide whole, fraction;
  };
  TR_INLINE Step step(Words word, Wide carry) const {
    const auto w = convert<uint64_t>(word);
    const auto lower = multiply_words(w, last) + w + (carry & 0xFFFFFFFFu);
    return {multiply_words(w, last >> 32) + (lower >> 32) + (carry >> 32), lower & 0xFFFFFFFFu};
  }

  TR_INLINE Lanes<int64_t> sample(auto& column) const {
    auto result = step(column.word(0), 0u);
    if (is_rare_case(column, any(last > (result.fraction ^ 0xFFFFFFFFu)))) {
      const auto second = step(column.word(1), 0u).whole;
      result = step(column.word(0), second);
      if (any((last >> 32) + 1 > (result.fraction ^ 0xFFFFFFFFu))) {
        Wide carry = 0u;
        TR_UNROLL
        for (int j = 3; j > 0; --j) carry = step(column.word(j), carry).whole;
        result = step(column.word(0), carry);
      }
    }
    return reinterpret<int64_t>(low + result.whole);
  }
};

}  // namespace torchrand::TR_TARGET
