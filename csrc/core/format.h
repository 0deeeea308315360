// The values that a dtype can hold, so that a sampler can keep its result inside the support.
// Clamping to such values before the store rounds is the same as clamping after it.
#pragma once

#include "core/maths.h"
#include "core/work.h"

namespace torchrand::TR_TARGET {

struct Format {
  double lowest, largest;
  double tiny;     // the smallest positive value
  double epsilon;  // the spacing above 1, relative; 0 for integers
  double smallest_normal = 1, half_over_epsilon = 0;  // of floating formats

  template <class T>
  static constexpr auto kExponent = Unsigned<T>(2 * kExponentBias<T> + 1) << kMantissaBits<T>;

  // The power of two at which the spacing around a finite x starts. It is a normal number.
  template <class T>
  TR_INLINE Lanes<T> binade(Lanes<T> x) const {
    return max(reinterpret<T>(reinterpret<Unsigned<T>>(x) & kExponent<T>), T(smallest_normal));
  }

  template <class T>
  TR_INLINE Lanes<T> spacing(Lanes<T> x) const {
    return max(binade(x) * T(epsilon), T(tiny));
  }

  // x / spacing(x), exactly and with no division.
  template <class T>
  TR_INLINE Lanes<T> in_steps(Lanes<T> x) const {
    const auto two_over_binade = reinterpret<T>(reinterpret<Unsigned<T>>(binade(x)) ^ kExponent<T>);
    return x * two_over_binade * T(half_over_epsilon);
  }

  TR_INLINE Mask<double> holds(Doubles x) const { return x >= lowest && x <= largest; }

  // The nearest value on one side of x, or the end of the range if that is nearer.
  TR_INLINE Doubles at_most(Doubles x) const {
    const auto inside = clamp(x, -largest, largest), step = spacing(inside);
    return floor(inside / step) * step;
  }
  TR_INLINE Doubles at_least(Doubles x) const { return 0.0 - at_most(-x); }
  TR_INLINE Doubles below(Doubles x) const {
    const auto bits = reinterpret<uint64_t>(abs(x));
    return at_most(select(x > 0.0, reinterpret<double>(bits - 1), -reinterpret<double>(bits + 1)));
  }
};

TR_INLINE Format format_of(DType dtype) {
  const auto real = [](double largest, double tiny, double epsilon) {
    return Format{-largest, largest, tiny, epsilon, tiny / epsilon, 0.5 / epsilon};
  };
  switch (dtype) {
    case DType::kBool: return {0, 1, 1, 0};
    case DType::kUInt8: return {0, UINT8_MAX, 1, 0};
    case DType::kInt8: return {INT8_MIN, INT8_MAX, 1, 0};
    case DType::kUInt16: return {0, UINT16_MAX, 1, 0};
    case DType::kInt16: return {INT16_MIN, INT16_MAX, 1, 0};
    case DType::kUInt32: return {0, UINT32_MAX, 1, 0};
    case DType::kInt32: return {INT32_MIN, INT32_MAX, 1, 0};
    case DType::kUInt64: return {0, 0x1p63 - 1024, 1, 0};  // integers are stored through int64
    case DType::kInt64: return {-0x1p63, 0x1p63 - 1024, 1, 0};
    case DType::kFloat8E4M3: return real(448, 0x1p-9, 0x1p-3);
    case DType::kFloat8E4M3Unsigned0: return real(240, 0x1p-10, 0x1p-3);
    case DType::kFloat8E5M2: return real(57344, 0x1p-16, 0x1p-2);
    case DType::kFloat8E5M2Unsigned0: return real(57344, 0x1p-17, 0x1p-2);
    case DType::kFloat16: return real(65504, 0x1p-24, 0x1p-10);
    case DType::kBFloat16: return real(0x1.FEp127, 0x1p-133, 0x1p-7);
    case DType::kFloat32: return real(double(kLargest<float>), 0x1p-149, 0x1p-23);
    default: return real(kLargest<double>, 0x1p-1074, 0x1p-52);
  }
}

// The closed range that a sampler's results are kept in. Neither end is 0.
template <class T>
struct Support {
  Lanes<T> low, high;

  TR_INLINE static Support finite(const Format& format) {
    return {T(format.lowest), T(format.largest)};
  }
  TR_INLINE static Support positive(const Format& format) {
    return {T(format.tiny), T(format.largest)};
  }

  TR_INLINE Lanes<T> keep(Lanes<T> x) const {
#ifdef __CUDA_ARCH__  // half the instructions, and the same result unless two zeros meet
    if constexpr (kIsFloat<T>) return ::fminf(::fmaxf(x, low), high);
    else
#endif
      return clamp(x, low, high);
  }
};

// The same between the caller's bounds: the dtype's values `first` to `last`, or where the bounds
// are equal, that number.
template <class T>
struct Bounds {
  Lanes<T> low, high;

  TR_INLINE Bounds(Doubles low, Doubles high, Doubles first, Doubles last)
      : low(convert<T>(select(low == high, low, first))),
        high(convert<T>(select(low == high, low, last))) {}

  TR_INLINE Lanes<T> keep(Lanes<T> x) const { return clamp(x, low, high); }
};

}  // namespace torchrand::TR_TARGET
