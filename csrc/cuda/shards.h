// What the builds of shard.cu offer.
#pragma once

#include "core/work.h"

namespace torchrand::cuda {

constexpr int kShards = TR_SHARDS;  // from build_support/cuda_build.py

// Launches work, not empty, whose sampler is Shard mod kShards. Returns whether its constant
// parameters are valid.
template <int Shard>
bool draw_shard(const Work& work, void* stream);

}  // namespace torchrand::cuda
