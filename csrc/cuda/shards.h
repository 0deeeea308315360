// What the builds of shard.cu offer.
#pragma once

#include <span>

#include "core/work.h"

namespace torchrand::cuda {

constexpr int kShards = 4;  // as in setup.py

// Launches work, not empty, whose sampler is Shard mod kShards. Returns whether its constant
// parameters are valid.
template <int Shard>
bool draw_shard(const Work& work, void* stream);

std::span<const Signature> samplers();

// Makes the device current for this library's CUDA runtime, which may not be torch's.
void use_device(int index);

}  // namespace torchrand::cuda
