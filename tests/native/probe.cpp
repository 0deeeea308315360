// Lets tests call the maths directly, and feed chosen words to any sampler. Built for one target.
#include <string_view>

#include "core/float_mode.h"
#include "distributions/all.h"

using namespace torchrand;
using namespace torchrand::TR_TARGET;

namespace {

template <class T>
T first_of(Lanes<T> x) {
  return first_lane<T>(x);
}

template <class T>
Lanes<T> evaluate(std::string_view name, Lanes<T> x) {
  namespace here = TR_TARGET;
  if (name == "log") return here::log(x);
  if (name == "log1p") return here::log1p(x);
  if (name == "exp") return here::exp(x);
  if (name == "sinpi") return sinpi(x);
  if (name == "probit") return probit(here::fma(x, T(2), T(-1)), x);
  if constexpr (!kIsFloat<T>) {
    if (name == "expm1") return here::expm1(x);
    if (name == "mills_ratio") return mills_ratio(x);
    if (name == "erf") return normal_masses(x).within;
    if (name == "stirling_error") return stirling_error(x);
  }
  return T(NAN);
}

// One attempt's words, and then the halfword.
struct ChosenColumn {
  const uint32_t* words;

  Words word(int j) { return words[j]; }
  Words rare(int j) { return words[kCommonWords + j]; }
  Words halfword() { return words[kAttemptWords]; }
};

struct Feeder {
  double (*feed)(const Format&, const double* params, ChosenColumn, bool* accepted);

  template <class S>
  static constexpr Feeder of() {
    if constexpr (S::kFilters) return {nullptr};
    else
      return {[](const Format& format, const double* numbers, ChosenColumn column, bool* accepted) {
        Lanes<typename S::Param> params[kMaxParams] = {};
        Lanes<typename S::Value> inputs[kMaxInputs] = {};
        for (int i = 0; i < S::kParams; ++i) params[i] = typename S::Param(numbers[i]);
        const auto result = sample(construct<S>(format, params), column, inputs);
        *accepted = true;
        if constexpr (S::kRejects)
          return *accepted = any(result.accepted), double(first_of(result.value));
        else return double(first_of(result));
      }};
  }
};

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT double maths(const char* name, bool wide, double x) {
  const FloatMode mode;
  return wide ? first_of(evaluate<double>(name, x))
              : double(first_of(evaluate<float>(name, float(x))));
}

EXPORT double feed(const char* name, bool wide, const double* params, const uint32_t* words,
                   bool* accepted) {
  const FloatMode mode;
  int found = -1;
  for (int i = 0; i < Samplers::kCount; ++i) {
    if (std::string_view(name) == Samplers::kSignatures[i].name && (found < 0 || wide)) found = i;
  }
  const Format format = format_of(wide ? DType::kFloat64 : DType::kFloat32);
  return Samplers::kTable<Feeder>[found].feed(format, params, {words}, accepted);
}

// How much of its margin the float32 test of a count uses. With `prob` 0 it is Poisson's.
EXPORT double share_of_margin(double first, double prob, double count, double height) {
  const Format format = format_of(DType::kFloat64);
  const auto share = [](Clearance<float> rough, Clearance<double> exact) {
    const double error = double(first_of(rough.amount)) - first_of(exact.amount);
    return fabs(error) / double(first_of(rough.margin()));
  };
  if (prob == 0) {
    const Poisson sampler(format, first);
    const double gap = count - first + 1;
    return share(sampler.clearance<float>(count, gap, height),
                 sampler.clearance<double>(count, gap, height));
  }
  const Binomial sampler(format, first, prob);
  const auto step = count - sampler.mode;
  return share(sampler.rough.clearance(step, count, first - count, height),
               sampler.exact.clearance(step, count, first - count, height));
}

// Whether a sieve rules out `input`, once raised to the score of `lead` under the same noise.
EXPORT bool is_ruled_out(bool logits, double temperature, float input, float lead,
                         const uint32_t* words) {
  const FloatMode mode;
  const auto sift = [&](const auto& sampler) {
    ChosenColumn column{words};
    auto sieve = sampler.sieve();
    sieve.raise(sampler.sample(column, double(lead)));
    return any(sieve.rules_out(input) || sieve.rules_out(input, column.word(0)));
  };
  const Format format = format_of(DType::kFloat64);
  return logits ? sift(LogitArgmax(format, temperature)) : sift(WeightArgmax(format));
}
