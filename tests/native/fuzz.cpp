// Compares the target TR_CANDIDATE with the portable one, bit for bit, on seeded hostile draws.
// Usage: fuzz CASES [SAMPLER]. It needs no torch, so it runs under sanitizers and emulators.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>

#include "cpu/target.h"
#include "other_cases.h"
#include "random_case.h"

// clang-format off
namespace torchrand::portable { extern const Target kTarget; }
namespace torchrand::TR_CANDIDATE { extern const Target kTarget; }
// clang-format on

namespace {

using namespace torchrand;
const Target &reference = portable::kTarget, &candidate = TR_CANDIDATE::kTarget;

// `a` is the candidate's output and `b` the reference's.
bool same_values(const std::vector<char>& a, const std::vector<char>& b, DType dtype) {
  bool same = true;
  portable::with_storage(dtype, [&]<class Stored>(Stored) {
    for (size_t i = 0; i < a.size(); i += sizeof(Stored)) {
      const auto is_nan = [&](const char* at) {
        return std::isnan(portable::cast<double>(*reinterpret_cast<const Stored*>(at)));
      };
#ifdef TR_BOCHS
      // Bochs 2.7's vcvtps2ph rounds a tie away from zero, where processors round it to even.
      if constexpr (std::is_same_v<Stored, portable::Float16>) {
        const auto bits = [](const char& at) { return reinterpret_cast<const Stored&>(at).bits; };
        if (bits(a[i]) == (bits(b[i]) | 1)) continue;
      }
#endif
      same &= std::memcmp(&a[i], &b[i], sizeof(Stored)) == 0 || (is_nan(&a[i]) && is_nan(&b[i]));
    }
  });
  return same;
}

bool takes_argmax(const Work& work) { return reference.signatures[work.sampler].takes_argmax; }

// Drivers cut a row into segments differently, so only each row's winner is compared.
std::vector<char> outcome(std::vector<char> output, const Work& work) {
  auto* segments = reinterpret_cast<Argmax*>(output.data());
  for (size_t i = 0; takes_argmax(work) && i < output.size() / sizeof(Argmax); ++i) {
    Argmax &best = segments[i - i % work.segments], &own = segments[i];
    if (own.score > best.score || (own.score == best.score && own.index < best.index)) best = own;
    if (std::isinf(best.score)) best.index = 0;  // a bad row, which has no winner
    if (&own != &best) own = {};
  }
  return output;
}

// The CUDA driver cannot look ahead: it must throw, or mark an element with NaN, or an argmax with
// +inf.
bool shows_invalid(RandomCase& draw, const Work& work) {
  const std::vector<char> blank = draw.output();
  bool shown = false;
  try {
    candidate.draw(work, in_uneven_pieces);
    portable::with_storage(work.dtype[kOut], [&]<class Stored>(Stored) {
      const auto* values = reinterpret_cast<const Stored*>(draw.output().data());
      for (size_t i = 0; i < blank.size() / sizeof(Stored); ++i) {
        const double x = portable::cast<double>(values[i]);
        shown |= takes_argmax(work) ? x == HUGE_VAL : std::isnan(x);
      }
    });
  } catch (const std::logic_error&) {
    shown = true;
  }
  std::copy(blank.begin(), blank.end(), draw.output().begin());
  return shown;
}

// FNV-1a of every value but NaN, by which runs on different machines are compared.
uint64_t digest = 0xCBF29CE484222325;

void add_to_digest(const std::vector<char>& output, DType dtype) {
  portable::with_storage(dtype, [&]<class Stored>(Stored) {
    for (size_t i = 0; i < output.size(); i += sizeof(Stored)) {
      const double x = portable::cast<double>(*reinterpret_cast<const Stored*>(&output[i]));
      if (x == x)
        digest = (digest ^ portable::reinterpret<uint64_t>(x)) * 0x100000001B3,
        digest ^= digest >> 32;
    }
  });
}

// Returns what went wrong, or null.
const char* run_case(int sampler, uint64_t seed) {
  const Signature& signature = reference.signatures[sampler];
  RandomCase draw(sampler, signature, seed);
  for (int attempt = 0; attempt < 10000; ++attempt) {
    draw.choose_params(signature);
    const Work work = describe(draw.request);
    const int64_t invalid = reference.find_invalid(work, in_uneven_pieces);
    if (candidate.find_invalid ? candidate.find_invalid(work, in_uneven_pieces) != invalid
                               : invalid >= 0 && attempt == 0 && !shows_invalid(draw, work)) {
      return "invalid parameters are judged differently";
    }
    if (invalid >= 0) continue;

    const std::vector<char> blank = draw.output();
    reference.draw(work, in_uneven_pieces);
    const std::vector<char> expected = outcome(draw.output(), work);
    add_to_digest(expected, work.dtype[kOut]);
    std::copy(blank.begin(), blank.end(), draw.output().begin());
    candidate.draw(work, in_uneven_pieces);
    return same_values(outcome(draw.output(), work), expected, work.dtype[kOut]) ? nullptr
                                                                                 : "values differ";
  }
  return "no valid parameters were found";
}

// The end of a draw of more than 2^32 elements. Only the emulated GPU skips the rest.
bool far_end_is_right(int64_t stride) {
  const int64_t size = (int64_t{1} << 33) + 21, last = 5000, start = size - last, one = 1;
  char* far = static_cast<char*>(mmap(nullptr, size * stride, PROT_READ | PROT_WRITE,
                                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  require(far != MAP_FAILED, "cannot reserve addresses");
  Request request{};
  request.sampler =
      find_sampler({reference.signatures, size_t(reference.samplers)}, "bernoulli", false);
  request.params[0].bits = portable::reinterpret<uint64_t>(0.5);
  request.out = {far, DType::kBool, {&size, 1}, {&stride, 1}};
  candidate.draw(describe(request), in_uneven_pieces);

  std::vector<char> expected(last);
  request.out = {expected.data(), DType::kBool, {&last, 1}, {&one, 1}};
  request.whole = {&size, 1}, request.start = {&start, 1};
  reference.draw(describe(request), in_uneven_pieces);
  bool same = true;
  for (int64_t i = 0; i < last; ++i) same &= far[(start + i) * stride] == expected[i];
  for (int i = 0; i < 64; ++i) same &= far[size * stride + i] == 0;  // on the last page too
  munmap(far, size * stride);
  return same;
}

}  // namespace

int main(int count, char** arguments) {
  const int cases = count > 1 ? std::atoi(arguments[1]) : 20;
  int compared = 0;
  for (int sampler = 0; sampler < reference.samplers; ++sampler) {
    if (count > 2 && sampler != std::atoi(arguments[2])) continue;
    for (int seed = 0; seed < cases; ++seed, ++compared) {
      if (const char* fault = run_case(sampler, uint64_t(sampler) << 32 | seed)) {
        std::printf("%s (sampler %d), case %d: %s\n", reference.signatures[sampler].name, sampler,
                    seed, fault);
        return 1;
      }
    }
  }
  for (int seed = 0; candidate.attend && seed < 2 * cases; ++seed, ++compared) {
    const auto run = seed % 2 ? run_attention : run_update;
    Matrices expected(seed), found(seed);
    run(reference, expected);
    if (!found.is_near(expected, run(candidate, found)))
      return std::printf("%s, case %d: values differ\n", seed % 2 ? "attention" : "update", seed),
             1;
  }
  if (!candidate.find_invalid && !(far_end_is_right(1) && far_end_is_right(2))) {
    return std::puts("values differ past 2^32 elements"), 1;
  }
  std::printf("%s matches %s in %d cases, with digest %016llx\n", candidate.name, reference.name,
              compared, static_cast<unsigned long long>(digest));
}
