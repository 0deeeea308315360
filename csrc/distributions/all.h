// Every sampler. Where a name has two, float64 tensors get the second.
#pragma once

#include "distributions/bernoulli.h"
#include "distributions/binomial.h"
#include "distributions/bits.h"
#include "distributions/child_key.h"
#include "distributions/dropout.h"
#include "distributions/exponential.h"
#include "distributions/log_normal.h"
#include "distributions/normal.h"
#include "distributions/trunc_normal.h"
#include "distributions/uniform.h"

namespace torchrand::TR_TARGET {

// clang-format off
using Samplers = SamplerList<
    Bernoulli,
    Binomial,
    Bits,
    ChildKey,
    Dropout<float>, Dropout<double>,
    Exponential<float>, Exponential<double>,
    LogNormal<float>, LogNormal<double>,
    Normal<float>, Normal<double>,
    TruncNormal<float>, TruncNormal<double>,
    Uniform<float>, Uniform<double>>;
// clang-format on

}  // namespace torchrand::TR_TARGET
