// What PTX's arithmetic instructions compute, from NVIDIA's "Parallel Thread Execution ISA". None
// of torchrand's headers is used. An instruction that is not in the table is an error.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <unordered_map>

namespace ptx {

constexpr int kLanes = 32;
using Lanes = uint32_t;  // a bit for each thread of a warp

// A register holds 64 bits for each lane. An instruction reads as many low bits as its type has.
struct Register {
  uint64_t lane[kLanes];
};

// Operand 0 is the destination.
using Arithmetic = void (*)(Register*, const int* operands, Lanes);

template <class T>
T read(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) return std::bit_cast<T>(uint32_t(bits));
  else if constexpr (std::is_same_v<T, double>) return std::bit_cast<T>(bits);
  else return T(bits);
}

template <class T>
uint64_t bits_of(T x) {
  // Single-precision instructions give one canonical NaN.
  if constexpr (std::is_same_v<T, float>) return x == x ? std::bit_cast<uint32_t>(x) : 0x7FFFFFFF;
  else if constexpr (std::is_same_v<T, double>) return std::bit_cast<uint64_t>(x);
  else return uint64_t(x);
}

inline void for_each_lane(Lanes lanes, auto visit) {
  for (; lanes; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

// The instruction that applies a function to operands of these types, in each active lane.
template <class... In, class Function>
Arithmetic lanewise(Function) {
  return [](Register* registers, const int* operands, Lanes lanes) {
    [&]<size_t... I>(std::index_sequence<I...>) {
      uint64_t* const out = registers[operands[0]].lane;
      const uint64_t* const in[] = {registers[operands[I + 1]].lane...};
      const auto compute = [&](int i) { out[i] = bits_of(Function{}(read<In>(in[I][i])...)); };
      if (~lanes) return for_each_lane(lanes, compute);
#pragma GCC ivdep
      for (int i = 0; i < kLanes; ++i) compute(i);
    }(std::index_sequence_for<In...>{});
  };
}

class InstructionTable : public std::unordered_map<std::string, Arithmetic> {
 public:
  InstructionTable() {
    add_bits<uint16_t>("16"), add_bits<uint32_t>("32"), add_bits<uint64_t>("64");
    add_floating<float>("f32"), add_floating<double>("f64");
    using U = uint32_t;
    using Wide = uint64_t;
    set("mul.wide.u32", lanewise<U, U>([](Wide a, Wide b) { return a * b; }));
    set("mul.wide.s32", lanewise<int32_t, int32_t>([](int64_t a, int64_t b) { return a * b; }));
    set("mov.pred", lanewise<bool>([](bool a) { return a; }));
    set("not.pred", lanewise<bool>([](bool a) { return !a; }));
    set("and.pred", lanewise<bool, bool>([](bool a, bool b) { return a && b; }));
    set("or.pred", lanewise<bool, bool>([](bool a, bool b) { return a || b; }));
    set("xor.pred", lanewise<bool, bool>([](bool a, bool b) { return a != b; }));
    set("prmt.b32", lanewise<U, U, U>([](Wide a, Wide b, U choice) {
          U result = 0;
          for (int i = 0; i < 4; ++i, choice >>= 4) {
            const auto byte = int8_t((b << 32 | a) >> 8 * (choice & 7));
            result |= U(uint8_t(choice & 8 ? byte >> 7 : byte)) << 8 * i;
          }
          return result;
        }));
    // The manual allows an error of one unit in the last place, so this has -1, 0 or 1 by turns.
    set("rcp.approx.ftz.f32", lanewise<float>([](float a) {
          const U exact = U(bits_of(1 / a));
          return std::isnormal(1 / a) ? exact + U(bits_of(a)) % 3 - 1 : exact;
        }));
    set("cvt.f64.f32", lanewise<float>([](double a) { return a; }));
    set("cvt.rn.f32.f64", lanewise<double>([](double a) { return float(a); }));
    set("cvt.f32.f16",
        lanewise<uint16_t>([](uint16_t a) { return float(std::bit_cast<_Float16>(a)); }));
    set("cvt.rn.f16.f32", lanewise<float>([](float a) {
          return a == a ? std::bit_cast<uint16_t>(_Float16(a)) : 0x7FFF;
        }));
    set("cvt.rn.bf16.f32", lanewise<U>([](U a) {
          const U high = a >> 16, low = a & 0xFFFF;
          return (a & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : high + (low + (high & 1) > 0x8000);
        }));
    set("cvt.s16.s8", lanewise<int8_t>([](int8_t a) { return a; }));
    // A mov to or from a pair of registers becomes these.
    set("join.b32", lanewise<uint16_t, uint16_t>([](U low, U high) { return high << 16 | low; }));
    set("join.b64", lanewise<U, U>([](Wide low, Wide high) { return high << 32 | low; }));
  }

 private:
  void set(const std::string& name, Arithmetic arithmetic) { (*this)[name] = arithmetic; }

  template <class T>
  void add_comparisons(const std::string& type) {
    set("setp.eq." + type, lanewise<T, T>([](T a, T b) { return a == b; }));
    set("setp.ne." + type, lanewise<T, T>([](T a, T b) { return a < b || a > b; }));
    set("setp.lt." + type, lanewise<T, T>([](T a, T b) { return a < b; }));
    set("setp.le." + type, lanewise<T, T>([](T a, T b) { return a <= b; }));
    set("setp.gt." + type, lanewise<T, T>([](T a, T b) { return a > b; }));
    set("setp.ge." + type, lanewise<T, T>([](T a, T b) { return a >= b; }));
  }

  // What does not depend on a sign. It is computed in 64 bits, of which readers take the low ones.
  template <class U>
  void add_bits(const std::string& width) {
    using Wide = uint64_t;
    constexpr unsigned kWidth = 8 * sizeof(U);
    for (const std::string& type : {"b" + width, "u" + width, "s" + width, "f" + width}) {
      set("mov." + type, lanewise<U>([](U a) { return a; }));
      set("selp." + type, lanewise<U, U, bool>([](U a, U b, bool first) { return first ? a : b; }));
    }
    for (const std::string& type : {"u" + width, "s" + width}) {
      set("add." + type, lanewise<U, U>([](Wide a, Wide b) { return a + b; }));
      set("sub." + type, lanewise<U, U>([](Wide a, Wide b) { return a - b; }));
      set("mul.lo." + type, lanewise<U, U>([](Wide a, Wide b) { return a * b; }));
      set("mad.lo." + type, lanewise<U, U, U>([](Wide a, Wide b, Wide c) { return a * b + c; }));
    }
    set("neg.s" + width, lanewise<U>([](Wide a) { return -a; }));
    set("not.b" + width, lanewise<U>([](Wide a) { return ~a; }));
    set("and.b" + width, lanewise<U, U>([](U a, U b) { return a & b; }));
    set("or.b" + width, lanewise<U, U>([](U a, U b) { return a | b; }));
    set("xor.b" + width, lanewise<U, U>([](U a, U b) { return a ^ b; }));
    set("clz.b" + width, lanewise<U>([](U a) { return std::countl_zero(a); }));
    set("shl.b" + width,
        lanewise<U, uint32_t>([](Wide a, uint32_t n) { return n < kWidth ? a << n : 0; }));
    set("bfi.b" + width,
        lanewise<U, U, uint8_t, uint8_t>([](Wide field, Wide base, int at, int length) {
          const Wide mask = length < 64 ? (Wide{1} << length) - 1 : ~Wide{0};
          return at < 64 ? (base & ~(mask << at)) | (field & mask) << at : base;
        }));
    add_comparisons<U>("b" + width);
    add_integer<U>("u" + width), add_integer<std::make_signed_t<U>>("s" + width);
  }

  template <class T>
  void add_integer(const std::string& type) {
    add_comparisons<T>(type);
    set("min." + type, lanewise<T, T>([](T a, T b) { return std::min(a, b); }));
    set("max." + type, lanewise<T, T>([](T a, T b) { return std::max(a, b); }));
    set("div." + type, lanewise<T, T>([](T a, T b) { return b ? T(a / b) : T(-1); }));
    set("shr." + type, lanewise<T, uint32_t>([](T a, uint32_t n) {
          return T(n < 8 * sizeof(T) ? a >> n : a >> (8 * sizeof(T) - 1) >> 1);
        }));
    for (const std::string to : {"u16", "s16", "u32", "s32", "u64", "s64"})
      set("cvt." + to + "." + type, lanewise<T>([](T a) { return a; }));
    add_conversions<T, float>(type, "f32"), add_conversions<T, double>(type, "f64");
  }

  template <class T, class F>
  void add_conversions(const std::string& integer, const std::string& floating) {
    set("cvt.rn." + floating + "." + integer, lanewise<T>([](T a) { return F(a); }));
    set("cvt.rzi." + integer + "." + floating, lanewise<F>([](F a) {
          using Limits = std::numeric_limits<T>;
          if (a != a)
            return sizeof(T) == 8 || sizeof(F) == 8 ? T(T{1} << (8 * sizeof(T) - 1)) : T{};
          return a >= F(Limits::max())   ? Limits::max()
                 : a <= F(Limits::min()) ? Limits::min()
                                         : T(a);
        }));
  }

  // Only the forms that name their rounding, since ptxas may fuse the others.
  template <class F>
  void add_floating(const std::string& type) {
    add_comparisons<F>(type);
    set("setp.equ." + type, lanewise<F, F>([](F a, F b) { return !(a < b || a > b); }));
    set("setp.neu." + type, lanewise<F, F>([](F a, F b) { return !(a == b); }));
    set("setp.ltu." + type, lanewise<F, F>([](F a, F b) { return !(a >= b); }));
    set("setp.leu." + type, lanewise<F, F>([](F a, F b) { return !(a > b); }));
    set("setp.gtu." + type, lanewise<F, F>([](F a, F b) { return !(a <= b); }));
    set("setp.geu." + type, lanewise<F, F>([](F a, F b) { return !(a < b); }));
    set("setp.nan." + type, lanewise<F, F>([](F a, F b) { return a != a || b != b; }));
    set("setp.num." + type, lanewise<F, F>([](F a, F b) { return a == a && b == b; }));
    set("add.rn." + type, lanewise<F, F>([](F a, F b) { return a + b; }));
    set("sub.rn." + type, lanewise<F, F>([](F a, F b) { return a - b; }));
    set("mul.rn." + type, lanewise<F, F>([](F a, F b) { return a * b; }));
    set("div.rn." + type, lanewise<F, F>([](F a, F b) { return a / b; }));
    set("fma.rn." + type, lanewise<F, F, F>([](F a, F b, F c) { return std::fma(a, b, c); }));
    set("rcp.rn." + type, lanewise<F>([](F a) { return 1 / a; }));
    set("sqrt.rn." + type, lanewise<F>([](F a) { return std::sqrt(a); }));
    set("abs." + type, lanewise<F>([](F a) { return std::abs(a); }));
    set("neg." + type, lanewise<F>([](F a) { return -a; }));
    set("cvt.rmi." + type + "." + type, lanewise<F>([](F a) { return std::floor(a); }));
    // A NaN gives way to the other operand, and -0 is below +0.
    set("min." + type, lanewise<F, F>([](F a, F b) {
          return b != b || a < b || (a == b && std::signbit(a)) ? a : b;
        }));
    set("max." + type, lanewise<F, F>([](F a, F b) {
          return b != b || a > b || (a == b && !std::signbit(a)) ? a : b;
        }));
  }
};

}  // namespace ptx
