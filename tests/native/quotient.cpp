// Tries the GPU's short division on every pair of floats that the normal's quantile divides, with
// every reciprocal that PTX's rcp.approx may give: those within one unit in the last place.
#include <cstdio>
#include <initializer_list>

#include "cpu/portable.h"
// The lanes come first.
#include "core/horner.h"

namespace torchrand::portable {

long tried = 0, wrong = 0;

float checked_quotient(float a, float b) {
  const float nearest = 1 / b;
  for (const int ulps : {-1, 0, 1}) {
    const float estimate = reinterpret<float>(reinterpret<int32_t>(nearest) + ulps);
    ++tried, wrong += refined_quotient(a, b, estimate) != a / b;
  }
  return a / b;
}
double checked_quotient(double a, double b) { return a / b; }

}  // namespace torchrand::portable

#define moderate_quotient checked_quotient
#include "core/gaussian.h"

int main() {
  using namespace torchrand::portable;
  for (float product = 0.25f; product >= kOuter<float>; product = nextafterf(product, 0))
    inner_ratio<float>(product);
  std::printf("%ld of %ld are wrong\n", wrong, tried);
}
