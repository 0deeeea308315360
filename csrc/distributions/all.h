// Every sampler. Where a name has two, float64 tensors get the second.
#pragma once

#include "distributions/bernoulli.h"
#include "distributions/beta.h"
#include "distributions/binomial.h"
#include "distributions/bits.h"
#include "distributions/cauchy.h"
#include "distributions/child_key.h"
#include "distributions/dropout.h"
#include "distributions/exp.h"
#include "distributions/exponential.h"
#include "distributions/filter.h"
#include "distributions/gamma.h"
#include "distributions/geometric.h"
#include "distributions/gumbel.h"
#include "distributions/gumbel_max.h"
#include "distributions/laplace.h"
#include "distributions/log_normal.h"
#include "distributions/noise.h"
#include "distributions/normal.h"
#include "distributions/permutation.h"
#include "distributions/poisson.h"
#include "distributions/randint.h"
#include "distributions/rounding.h"
#include "distributions/trunc_normal.h"
#include "distributions/uniform.h"

namespace torchrand::TR_TARGET {

// clang-format off
using Samplers = SamplerList<
    Bernoulli,
    Beta<float>, Beta<double>,
    BetaPart<float>, BetaPart<double>,
    Binomial,
    Bits,
    Cauchy<float>, Cauchy<double>,
    ChildKey,
    Dropout<float>, Dropout<double>,
    DropoutAdd<float>, DropoutAdd<double>,
    Exp,
    Exponential<float>, Exponential<double>,
    Gamma<float>, Gamma<double>,
    GaussianNoise<float>, GaussianNoise<double>,
    Geometric,
    Gumbel<float>, Gumbel<double>,
    Laplace<float>, Laplace<double>,
    LogGamma,
    LogNormal<float>, LogNormal<double>,
    LogitArgmax,
    Merge<float>, Merge<double>,
    Normal<float>, Normal<double>,
    Permutation,
    Poisson,
    RandInt,
    StochasticAdd,
    StochasticRound<float>, StochasticRound<double>,
    TruncNormal<float>, TruncNormal<double>,
    Uniform<float>, Uniform<double>,
    WeightArgmax,
    WeightScore,
    PackedBernoulli,
    Filter<float>, Filter<double>>;
// clang-format on

}  // namespace torchrand::TR_TARGET
