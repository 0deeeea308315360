// What the builds of shard.cu offer.
#pragma once

#include "core/work.h"

namespace torchrand::cuda {

constexpr int kShards = TR_SHARDS;  // from build_support/cuda_build.py

// Launches work, not empty, whose sampler is Shard mod kShards. Returns whether its constant
// parameters are valid.
template <int Shard>
bool draw_shard(const Work& work, void* stream);

// Launches the part of an update that is computed in float, for shard 0, or in double, for shard 1.
template <int Shard>
void update_shard(const ListUpdate& list, void* stream);

}  // namespace torchrand::cuda
