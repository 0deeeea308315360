// From a column's words to the standard draws that distributions are made of.
//
// A column gives word(j) for j < kCommonWords, rare(j) for the attempt's words after those, and
// halfword(), the position's 16 bits for coin flips.
#pragma once

#include "core/gaussian.h"
#include "core/philox.h"

namespace torchrand::TR_TARGET {

template <class T>
constexpr int kUnitWords = sizeof(T) / 4;

template <class Column>
concept Speculative = requires(Column column) { column.is_spoilt; };

// Whether to take the branch for a rare case. A speculative column never does, but notes that it
// should have, and its driver draws that element again.
template <class Column>
TR_INLINE bool is_rare_case(Column& column, bool is_so) {
  if constexpr (Speculative<Column>) return column.is_spoilt |= is_so, false;
  else return is_so;
}

TR_INLINE Doubles to_double(Words word) {
  return convert<double>(reinterpret<int32_t>(word ^ 0x80000000u)) + 0x1p31;
}

// A uniform u in (0, 1), in two forms that keep their precision where a float near 1 cannot.
template <class T>
struct Unit {
  Lanes<T> edge;    // u below one half, and u - 1 above it
  Lanes<T> centre;  // 2 u - 1

  TR_INLINE Lanes<T> value() const { return select(edge < T(0), edge + T(1), edge); }
  TR_INLINE Lanes<T> complement() const { return select(edge < T(0), -edge, T(1) - edge); }
};

// The unit whose binary digits start with word j, and for double word j + 1.
template <class T, class Column>
TR_INLINE Unit<T> coarse_unit(Column& column, int j) {
  const Words first = column.word(j);
  const auto from_edge = convert<T>(reinterpret<int32_t>(first));
  const auto from_centre = convert<T>(reinterpret<int32_t>(first ^ 0x80000000u));
  Lanes<T> rest = T(0x1p-33);  // what the later digits add, exactly
  if constexpr (!kIsFloat<T>) {
    const auto second = reinterpret<int32_t>(column.word(j + 1) ^ 0x80000000u);
    rest = fma(convert<T>(second), 0x1p-64, 0x1p-33 + 0x1p-65);
  }
  return {fma(from_edge, T(0x1p-32), rest), fma(from_centre, T(0x1p-31), rest + rest)};
}

// Within 2^-17 of an end those have few digits left, and rare word j supplies more.
template <class T>
constexpr T kNearEnd = T(0x1p-17);

template <class T>
TR_APART Lanes<T> fine_edge(auto& column, int j) {
  const auto edge = coarse_unit<T>(column, j).edge;
  // Above one half, the distance to the end has the complement of u's digits.
  const Words first = column.word(j);
  const auto flip = reinterpret<uint32_t>(reinterpret<int32_t>(first) >> 31);
  auto digits = to_double(column.rare(j) ^ flip) + 0.5;
  if constexpr (!kIsFloat<T>) digits = fma(digits, 0x1p-32, to_double(column.word(j + 1) ^ flip));
  const auto distance = fma(digits, 0x1p-32, to_double(first ^ flip)) * 0x1p-32;
  return select(abs(edge) < kNearEnd<T>, with_sign_of(edge, convert<T>(distance)), edge);
}

// nvcc 12.0 and 12.1 crash on a function that has both an auto parameter and a default argument.
template <class T, class Column>
TR_INLINE Unit<T> draw_unit(Column& column, int j = 0) {
  auto u = coarse_unit<T>(column, j);
  if (TR_RARELY(is_rare_case(column, any_below(abs(u.edge), kNearEnd<T>))))
    u.edge = fine_edge<T>(column, j);
  return u;
}

// log(u), which is never 0.
template <class T>
TR_INLINE Lanes<T> log(Unit<T> u) {
  auto parts = reduce(u.value());
  parts.fraction = select(parts.exponent == T(0), u.edge, parts.fraction);
  return log(parts);
}

template <class T>
TR_APART Lanes<T> any_normal(auto& column, int j) {
  const auto u = draw_unit<T>(column, j);
  return probit(u.centre, abs(u.edge));
}

// What any_normal gives, with one test in place of two.
template <class T, class Column>
TR_INLINE Lanes<T> draw_normal(Column& column, int j = 0) {
  const auto u = coarse_unit<T>(column, j);
  const auto product = product_of<T>(abs(u.edge));
  if (TR_RARELY(is_rare_case(column, any_below(product, kOuter<T>))))
    return any_normal<T>(column, j);
  return u.centre * inner_ratio<T>(product);
}

// Stands for a column whose coin the driver has flipped already.
struct Flipped {
  bool heads;
};

// True with probability exactly p: whether the number whose digits are the halfword and then the
// rare words is less than p. The halfword settles it unless it ties with p's first 16 digits.
template <class T>
struct Coin {
  Lanes<int32_t> threshold;
  Lanes<T> remainder;

  Coin() = default;
  TR_INLINE explicit Coin(Lanes<T> p) {
    const auto scaled = p * T(65536), whole = floor(scaled);
    threshold = convert<int32_t>(whole);
    remainder = scaled - whole;
  }

  // The same coin, with no arithmetic in double until a tie needs the remainder.
  TR_INLINE explicit Coin(float p)
    requires(kLanes == 1 && !kIsFloat<T>)
  {
    const Coin<float> narrow(p);
    threshold = narrow.threshold, remainder = T(narrow.remainder);
  }

  TR_INLINE Mask<float> flip(Flipped& coin) const { return Mask<float>(coin.heads); }

  template <class Column>
  TR_INLINE Mask<float> flip(Column& column) const {
    const auto halfword = reinterpret<int32_t>(column.halfword());
    const Mask<float> heads = halfword < threshold;
    const bool any_tied = any_below(reinterpret<uint32_t>(halfword ^ threshold), 1);
    if (!TR_RARELY(is_rare_case(column, any_tied))) return heads;

    Mask<double> open = halfword == threshold, won = heads;
    auto rest = convert<double>(remainder);
    // A double has no digit after the 1074th, so this ends within 34 words.
    for (int j = 0; any(open && rest > 0.0); ++j) {
      const auto scaled = rest * 0x1p32, digits = floor(scaled), word = to_double(column.rare(j));
      won = won || (open && word < digits);
      open = open && word == digits;
      rest = scaled - digits;
    }
    return won;
  }
};

}  // namespace torchrand::TR_TARGET
