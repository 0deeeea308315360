// The least that one core must do for a uniform, an exponential and a dropout on torchrand's
// stream, as a speed to compare with. It shares no code with the kernels, and has no strides,
// edges, parameters, clamps or refined tails. It is compiled for AVX-512 or for AVX2, and a count
// must be a multiple of 1024.
#include <immintrin.h>

#include <cstdint>

#ifdef __AVX512F__
#define WIDE(name) _mm512_##name
constexpr int kBytes = 64;
#else
#define WIDE(name) _mm256_##name
constexpr int kBytes = 32;
#endif

namespace {

typedef long long Longs __attribute__((vector_size(kBytes)));
typedef uint32_t Words __attribute__((vector_size(kBytes)));
typedef int32_t Ints __attribute__((vector_size(kBytes)));
typedef uint16_t Halfwords __attribute__((vector_size(kBytes)));
typedef float Floats __attribute__((vector_size(kBytes), aligned(4), may_alias));
constexpr int kWords = kBytes / 4, kBlocks = kBytes / 8;
constexpr int kChains = 4;  // in flight at once. Fewer are slower on both instruction sets.

Floats all(float x) { return WIDE(set1_ps)(x); }
Floats fma(Floats a, Floats b, Floats c) { return WIDE(fmadd_ps)(a, b, c); }
Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
Longs times(Longs a, uint32_t b) { return WIDE(mul_epu32)(a, Longs{} + b); }
Longs swapped(Longs a) { return WIDE(shuffle_epi32)(a, _MM_PERM_CDAB); }

// Calls use(i, words) with the i-th register of the Philox stream. A word is the low half of a
// lane.
void for_each_register(uint64_t seed, uint32_t tag, int64_t registers, auto use) {
  Longs order;
  for (int i = 0; i < kBlocks; ++i) order[i] = i / 2 + i % 2 * kBlocks / 2;
  for (int64_t at = 0; at < registers; at += 2 * kChains) {
    Longs x[kChains][4];
    for (int c = 0; c < kChains; ++c) {
      x[c][0] = order + (at / 2 + c) * kBlocks, x[c][1] = x[c][2] = Longs{};
      x[c][3] = Longs{} + tag;
    }
#pragma GCC unroll 10
    for (uint64_t round = 0; round < 10; ++round) {
      const long long key0 = seed + round * 0x9E3779B9, key1 = (seed >> 32) + round * 0xBB67AE85;
      for (auto& [a, b, c, d] : x) {
        const Longs p = times(a, 0xD2511F53), q = times(c, 0xCD9E8D57);
        a = swapped(q) ^ (b ^ key0), c = swapped(p) ^ (d ^ key1), b = q, d = p;
      }
    }
#pragma GCC unroll 4
    for (int c = 0; c < kChains; ++c) {
      const Floats ab = WIDE(shuffle_ps)((Floats)x[c][0], (Floats)x[c][1], 0x88);
      const Floats cd = WIDE(shuffle_ps)((Floats)x[c][2], (Floats)x[c][3], 0x88);
      use(at + 2 * c, (Words)WIDE(shuffle_ps)(ab, cd, 0x88));
      use(at + 2 * c + 1, (Words)WIDE(shuffle_ps)(ab, cd, 0xDD));
    }
  }
}

Floats unit(Words words) { return to_floats((Ints)(words >> 8)) * 0x1p-24f; }

// The series has the degree of the kernels' polynomial, though not its accuracy.
Floats minus_log(Floats u) {
  const Ints exponent = ((Ints)u - 0x3F3504F3) >> 23;
  const Floats f = (Floats)((Ints)u - (exponent << 23)) - 1.0f;
  Floats series = all(0.1f);
#pragma GCC unroll 9
  for (int n = 9; n > 0; --n) series = fma(series, f, all((n % 2 ? -1.0f : 1.0f) / float(n)));
  return fma(to_floats(exponent), all(-0.6931472f), series * f);
}

// `x` times `scale` where the halfwords are at least `threshold`, and else 0.
void keep(Floats* out, const Floats* x, Halfwords halfwords, uint16_t threshold, float scale) {
#ifdef __AVX512F__
  const uint32_t kept = _mm512_cmpge_epu16_mask((__m512i)halfwords, _mm512_set1_epi16(threshold));
  for (int i = 0; i < 2; ++i) out[i] = _mm512_maskz_mul_ps(kept >> 16 * i, x[i], all(scale));
#else
  const auto kept = (__m256i)(halfwords >= threshold);
  out[0] = _mm256_and_ps(x[0] * scale, (__m256)_mm256_cvtepi16_epi32(_mm256_castsi256_si128(kept)));
  out[1] =
      _mm256_and_ps(x[1] * scale, (__m256)_mm256_cvtepi16_epi32(_mm256_extracti128_si256(kept, 1)));
#endif
}

}  // namespace

extern "C" {

void uniform(Floats* out, int64_t count, uint64_t seed) {
  for_each_register(seed, 0, count / kWords, [&](int64_t i, Words w) { out[i] = unit(w); });
}

void exponential(Floats* out, int64_t count, uint64_t seed) {
  for_each_register(seed, 0, count / kWords, [&](int64_t i, Words w) {
    out[i] = minus_log(fma(to_floats((Ints)(w >> 1)), all(0x1p-31f), all(0x1p-32f)));
  });
}

// With p = 0.1. It returns whether a halfword tied with p, which the kernels would have to settle.
bool dropout(Floats* out, int64_t count, uint64_t seed, const Floats* x) {
  constexpr uint16_t kThreshold = 6553;
  Halfwords nearest = ~Halfwords{};
  for_each_register(seed, 1, count / (2 * kWords), [&](int64_t i, Words w) {
    const Halfwords distance = (Halfwords)w ^ kThreshold;
    nearest = distance < nearest ? distance : nearest;
    for (int k = 0; k < 2 * kBytes; k += 64) {  // or the loop waits for its stores
      __builtin_prefetch(reinterpret_cast<const char*>(x + 2 * i) + k + 1024);
      __builtin_prefetch(reinterpret_cast<const char*>(out + 2 * i) + k + 1024);
    }
    keep(out + 2 * i, x + 2 * i, (Halfwords)w, kThreshold, 1 / 0.9f);
  });
  for (int i = 0; i < 2 * kWords; ++i) {
    if (nearest[i] == 0) return true;
  }
  return false;
}
}
