// The lane type of the vector targets, on the vector extensions of GCC and clang.
//
// A target first defines kRegisterBytes, kLanes, kGroups and, in namespace `native`, the few
// operations on registers that the extensions lack. A Pack spans several registers, so that long
// chains of dependent operations overlap, and has as many lanes of double as of float.
#pragma once
#define TR_VECTOR_LANES

#include <bit>
#include <utility>

#include "core/scalar.h"

namespace torchrand::TR_TARGET {

template <class T, int Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));
};
template <class T>
using Register = typename VectorOf<T, kRegisterBytes>::Type;

// Lane i of the result is lane Pick(i) of a and b laid end to end.
template <auto Pick, class V, size_t... I>
TR_INLINE V shuffle(V a, V b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick(I)...);
#else
  return __builtin_shuffle(a, b, Register<uint32_t>{Pick(I)...});
#endif
}
template <auto Pick, class V>
TR_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<sizeof a / sizeof a[0]>{});
}

template <class T, int N, bool = N * sizeof(T) == kRegisterBytes>
struct Parts;
template <class T, int N>
struct Pack;
template <class T, int N>
struct Truth;

template <class T, int N>
struct Parts<T, N, true> {
  static constexpr bool kSingle = true;
  Register<T> all;

  TR_INLINE static Parts of(T x) { return {x - Register<T>{}}; }
};

template <class T, int N>
struct Parts<T, N, false> {
  static constexpr bool kSingle = false;
  using Half = Pack<T, N / 2>;
  Half low, high;

  TR_INLINE static Parts of(T x) { return {x, x}; }
};

// The Pack<R, N> whose registers are `operation` of the arguments' registers.
template <class R, int N, class Operation, class... T>
TR_INLINE Pack<R, N> each(Operation operation, const Pack<T, N>&... x) {
  if constexpr (Pack<R, N>::kSingle) return Parts<R, N>{(Register<R>)operation(x.all...)};
  else return Parts<R, N>{each<R>(operation, x.low...), each<R>(operation, x.high...)};
}

#define TR_ARITHMETIC(op)                                                  \
  friend TR_INLINE Pack operator op(const Pack& a, const Pack& b) {        \
    return each<T>([] TR_LAMBDA(auto x, auto y) { return x op y; }, a, b); \
  }
#define TR_COMPARISON(op)                                                          \
  friend TR_INLINE Truth<Signed<T>, N> operator op(const Pack& a, const Pack& b) { \
    return each<Signed<T>>([] TR_LAMBDA(auto x, auto y) { return x op y; }, a, b); \
  }

template <class T, int N>
struct Pack : Parts<T, N> {
  Pack() = default;
  TR_INLINE Pack(const Parts<T, N>& parts) : Parts<T, N>(parts) {}
  TR_INLINE Pack(T x) : Parts<T, N>(Parts<T, N>::of(x)) {}

  // clang-format off
  TR_ARITHMETIC(+) TR_ARITHMETIC(-) TR_ARITHMETIC(*) TR_ARITHMETIC(/)
  TR_ARITHMETIC(&) TR_ARITHMETIC(|) TR_ARITHMETIC(^)
  TR_COMPARISON(<) TR_COMPARISON(<=) TR_COMPARISON(>) TR_COMPARISON(>=) TR_COMPARISON(==)
      // clang-format on

      friend TR_INLINE Pack operator-(const Pack& a) {
    return each<T>([] TR_LAMBDA(auto x) { return -x; }, a);
  }
  friend TR_INLINE Pack operator<<(const Pack& a, int bits) {
    return each<T>([bits] TR_LAMBDA(auto x) { return x << bits; }, a);
  }
  friend TR_INLINE Pack operator>>(const Pack& a, int bits) {
    return each<T>([bits] TR_LAMBDA(auto x) { return x >> bits; }, a);
  }
};

template <class To, class From, int N>
TR_INLINE Pack<To, N> reinterpret(const Pack<From, N>& a) {
  static_assert(sizeof(To) == sizeof(From));
  return each<To>([] TR_LAMBDA(auto x) { return x; }, a);
}

template <class To, class From, int N>
TR_INLINE Pack<To, N> convert(const Pack<From, N>& a) {
  using Result = Parts<To, N>;
  if constexpr (sizeof(To) == sizeof(From)) {
    return each<To>([] TR_LAMBDA(auto x) { return __builtin_convertvector(x, Register<To>); }, a);
  } else if constexpr (Pack<From, N>::kSingle) {
    using Half = Parts<To, N / 2>;
    return Result{Half{(Register<To>)native::widen<0>(a.all, To{})},
                  Half{(Register<To>)native::widen<1>(a.all, To{})}};
  } else if constexpr (Result::kSingle) {
    return Result{(Register<To>)native::narrow(a.low.all, a.high.all, To{})};
  } else {
    return Result{convert<To>(a.low), convert<To>(a.high)};
  }
}

// A comparison's result: all ones or all zeros in each lane. It converts between lane widths.
template <class T, int N>
struct Truth {
  Pack<T, N> bits;

  Truth() = default;
  TR_INLINE Truth(const Pack<T, N>& bits) : bits(bits) {}
  TR_INLINE explicit Truth(bool all) : bits(-T(all)) {}
  template <class U>
  TR_INLINE Truth(const Truth<U, N>& other) : bits(convert<T>(other.bits)) {}

  TR_INLINE Truth operator!() const { return bits ^ -1; }
  TR_INLINE Truth operator&&(const Truth& other) const { return bits & other.bits; }
  TR_INLINE Truth operator||(const Truth& other) const { return bits | other.bits; }
};

template <class T>
using Lanes = Pack<T, kLanes>;
template <class T>
using Mask = Truth<Signed<T>, kLanes>;

template <class T, int N>
TR_INLINE Pack<T, N> select(const Same<Truth<Signed<T>, N>>& mask, const Pack<T, N>& yes,
                            const Same<Pack<T, N>>& no) {
  return each<T>([] TR_LAMBDA(auto m, auto x, auto y) { return m < 0 ? x : y; }, mask.bits, yes,
                 no);
}

// Bit i is lane i.
template <class T, int N>
TR_INLINE uint64_t lane_bits(const Truth<T, N>& mask) {
  if constexpr (Pack<T, N>::kSingle) return native::signs(mask.bits.all);
  else return lane_bits<T, N / 2>(mask.bits.low) | lane_bits<T, N / 2>(mask.bits.high) << N / 2;
}

template <class T, int N>
TR_INLINE bool any(const Truth<T, N>& mask) {
  if constexpr (Pack<T, N>::kSingle) return native::signs(mask.bits.all) != 0;
  else return any<T, N / 2>(mask.bits.low | mask.bits.high);
}

template <class T, int N>
TR_INLINE Pack<T, N> min(const Pack<T, N>& a, const Same<Pack<T, N>>& b) {
  if constexpr (std::is_integral_v<T>)
    return each<T>([] TR_LAMBDA(auto x, auto y) { return x < y ? x : y; }, a, b);
  else return each<T>([] TR_LAMBDA(auto x, auto y) { return native::min(x, y); }, a, b);
}
template <class T, int N>
TR_INLINE Pack<T, N> max(const Pack<T, N>& a, const Same<Pack<T, N>>& b) {
  if constexpr (std::is_integral_v<T>)
    return each<T>([] TR_LAMBDA(auto x, auto y) { return x > y ? x : y; }, a, b);
  else return each<T>([] TR_LAMBDA(auto x, auto y) { return native::max(x, y); }, a, b);
}

template <size_t Words>
constexpr uint32_t across(size_t i) {
  return uint32_t(i ^ Words);
}

// Combines all the lanes, by an operation on packs whose order does not matter.
template <class T, int N, int Step = N / 2>
TR_INLINE T fold(const Pack<T, N>& a, auto operation) {
  if constexpr (!Pack<T, N>::kSingle) {
    return fold(operation(a.low, a.high), operation);
  } else if constexpr (Step == 0) {
    return a.all[0];
  } else {
    using V = Register<uint32_t>;
    const auto swapped = each<T>(
        [] TR_LAMBDA(auto x) { return shuffle<across<Step * sizeof(T) / 4>>((V)x, (V)x); }, a);
    return fold<T, N, Step / 2>(operation(a, swapped), operation);
  }
}

// One comparison serves all the registers.
template <class T, int N>
TR_INLINE bool any_below(const Pack<T, N>& a, Same<T> limit) {
  if constexpr (Pack<T, N>::kSingle) return any(a < limit);
  else return any_below(min(a.low, a.high), limit);
}

template <class T, int N>
TR_INLINE Pack<T, N> fma(const Pack<T, N>& a, const Same<Pack<T, N>>& b,
                         const Same<Pack<T, N>>& c) {
  return each<T>([] TR_LAMBDA(auto x, auto y, auto z) { return native::fma(x, y, z); }, a, b, c);
}
template <class T, int N>
TR_INLINE Pack<T, N> sqrt(const Pack<T, N>& a) {
  return each<T>([] TR_LAMBDA(auto x) { return native::sqrt(x); }, a);
}
template <class T, int N>
TR_INLINE Pack<T, N> floor(const Pack<T, N>& a) {
  return each<T>([] TR_LAMBDA(auto x) { return native::floor(x); }, a);
}
template <class T, int N>
TR_INLINE Pack<T, N> abs(const Pack<T, N>& a) {
  return reinterpret<T>(reinterpret<Unsigned<T>>(a) & (~Unsigned<T>{0} >> 1));
}

template <int N>
TR_INLINE Pack<uint64_t, N> multiply_words(const Pack<uint64_t, N>& a,
                                           const Same<Pack<uint64_t, N>>& b) {
  return each<uint64_t>([] TR_LAMBDA(auto x, auto y) { return native::multiply_words(x, y); }, a,
                        b);
}

// A shuffle, not a shift, which would compete with the multiplies for their port.
constexpr uint32_t neighbour(size_t i) { return uint32_t(i ^ 1); }
template <int N>
TR_INLINE Pack<uint64_t, N> high_word(const Pack<uint64_t, N>& a) {
  using V = Register<uint32_t>;
  return each<uint64_t>([] TR_LAMBDA(auto x) { return shuffle<neighbour>((V)x, (V)x); }, a);
}

template <class T, int N = kLanes>
TR_INLINE Pack<T, N> load(const T* from) {
  Parts<T, N> x;
  if constexpr (x.kSingle) memcpy(&x.all, from, sizeof x.all);
  else x = {load<T, N / 2>(from), load<T, N / 2>(from + N / 2)};
  return x;
}

template <class T, int N>
TR_INLINE void store(T* to, const Pack<T, N>& x) {
  if constexpr (Pack<T, N>::kSingle) memcpy(to, &x.all, sizeof x.all);
  else store(to, x.low), store(to + N / 2, x.high);
}

template <size_t N>
struct Registers {
  Register<uint32_t> each[N];
};

// A copy of a struct of Lanes, each of which holds one value throughout. In the copy, the compiler
// can see that a pack's registers are the same.
template <class S, size_t... I>
TR_INLINE S with_one_register_each(const S& s, std::index_sequence<I...>) {
  constexpr size_t kPerPack = sizeof(Lanes<uint32_t>) / kRegisterBytes;
  static_assert(sizeof...(I) % kPerPack == 0);
  const auto* const words = reinterpret_cast<const uint32_t*>(&s);
  return std::bit_cast<S>(Registers<sizeof...(I)>{
      {load<uint32_t, kLanes / kPerPack>(words + I / kPerPack * kLanes).all...}});
}
template <class S>
TR_INLINE S with_one_register_each(const S& s) {
  return with_one_register_each(s, std::make_index_sequence<sizeof(S) / kRegisterBytes>{});
}

// Between 16-bit storage and 32-bit lanes.

template <int N = kLanes>
TR_INLINE Pack<uint32_t, N> load_halfwords(const uint16_t* from) {
  using Result = Parts<uint32_t, N>;
  if constexpr (Result::kSingle) return Result{(Register<uint32_t>)native::load_halfwords(from)};
  else return Result{load_halfwords<N / 2>(from), load_halfwords<N / 2>(from + N / 2)};
}

template <int N>
TR_INLINE void store_halfwords(uint16_t* to, const Pack<uint32_t, N>& x) {
  if constexpr (Pack<uint32_t, N / 2>::kSingle) native::store_halfwords(to, x.low.all, x.high.all);
  else store_halfwords(to, x.low), store_halfwords(to + N / 2, x.high);
}

template <int N = kLanes>
TR_INLINE Pack<float, N> load_float16(const uint16_t* from) {
  using Result = Parts<float, N>;
  if constexpr (Result::kSingle) return Result{native::load_float16(from)};
  else return Result{load_float16<N / 2>(from), load_float16<N / 2>(from + N / 2)};
}

template <int N>
TR_INLINE void store_float16(uint16_t* to, const Pack<float, N>& x) {
  if constexpr (Pack<float, N>::kSingle) native::store_float16(to, x.all);
  else store_float16(to, x.low), store_float16(to + N / 2, x.high);
}

// Philox keeps each word in the low half of a 64-bit lane: one multiply then gives both halves of a
// product. A Group is one register of such lanes.
constexpr int kGroup = kRegisterBytes / 8;
using Group = Pack<uint64_t, kGroup>;

TR_INLINE Group load_group(const uint64_t* from) { return load<uint64_t, kGroup>(from); }

// store_blocks wants the first half of its blocks in the even lanes, so that it shuffles within 128
// bits only.
constexpr uint32_t block_order(size_t i) {
  const size_t lane = i / 2;
  return uint32_t((lane / 2 + lane % 2 * kGroup / 2) * 2 + i % 2);
}
TR_INLINE Group in_block_order(Group a) {
  using V = Register<uint32_t>;
  return each<uint64_t>([] TR_LAMBDA(auto x) { return shuffle<block_order>((V)x, (V)x); }, a);
}

constexpr uint32_t even_words(size_t i) {
  return uint32_t(i / 4 * 4 + i % 2 * 2 + (i & 2) * kRegisterBytes / 8);
}
constexpr uint32_t odd_words(size_t i) { return even_words(i) + 1; }

TR_INLINE void store_blocks(uint32_t* to, Group a, Group b, Group c, Group d) {
  using V = Register<float>;  // for which x86 has each of these shuffles as one instruction
  const V ab = shuffle<even_words>((V)a.all, (V)b.all),
          cd = shuffle<even_words>((V)c.all, (V)d.all);
  const V first = shuffle<even_words>(ab, cd), second = shuffle<odd_words>(ab, cd);
  memcpy(to, &first, sizeof first);
  memcpy(to + 2 * kGroup, &second, sizeof second);
}

}  // namespace torchrand::TR_TARGET
