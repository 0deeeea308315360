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
  Lanes<T> rest = T(0.5);
  if constexpr (!kIsFloat<T>) rest = fma(to_double(column.word(j + 1)), 0x1p-32, 0x1p-33);
  return {fma(from_edge, T(0x1p-32), rest * T(0x1p-32)),
          fma(from_centre, T(0x1p-31), rest * T(0x1p-31))};
}

// Within 2^-17 of an end those have few digits left, and rare word j supplies more.
template <class T, class Column>
TR_INLINE Lanes<T> refine(Column& column, int j, Lanes<T> edge) {
  const auto near_end = abs(edge) < T(0x1p-17);
  if (!TR_RARELY(any(near_end))) return edge;
  // Above one half, the distance to the end has the complement of u's digits.
  const Words first = column.word(j);
  const auto flip = reinterpret<uint32_t>(reinterpret<int32_t>(first) >> 31);
  auto digits = to_double(column.rare(j) ^ flip) + 0.5;
  if constexpr (!kIsFloat<T>) digits = fma(digits, 0x1p-32, to_double(column.word(j + 1) ^ flip));
  const auto distance = fma(digits, 0x1p-32, to_double(first ^ flip)) * 0x1p-32;
  return select(near_end, with_sign_of(edge, convert<T>(distance)), edge);
}

template <class T, class Column>
TR_INLINE Unit<T> draw_unit(Column& column, int j = 0) {
  const auto u = coarse_unit<T>(column, j);
  return {refine(column, j, u.edge), u.centre};
}

// log(u), which is never 0.
template <class T>
TR_INLINE Lanes<T> log(Unit<T> u) {
  auto parts = reduce(u.value());
  parts.fraction = select(parts.exponent == T(0), u.edge, parts.fraction);
  return log(parts);
}

template <class T, class Column>
TR_INLINE Lanes<T> draw_normal(Column& column, int j = 0) {
  const auto u = coarse_unit<T>(column, j);
  return probit(u.centre, abs(u.edge), [&] { return abs(refine(column, j, u.edge)); });
}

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

  template <class Column>
  TR_INLINE Mask<float> flip(Column& column) const {
    const auto halfword = reinterpret<int32_t>(column.halfword());
    const Mask<float> heads = halfword < threshold, tied = halfword == threshold;
    if (!TR_RARELY(any(tied))) return heads;

    Mask<double> open = tied, won = heads;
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
