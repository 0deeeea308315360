// The CUDA driver as one more target for fuzz.cpp. With TR_ONLY, it serves one sampler alone.
#include "host_device.h"
// The platform comes first.
#include "cpu/target.h"
#include "cuda/driver.h"

namespace torchrand::cuda_on_host {

#ifdef TR_ONLY
constexpr int kShard = TR_ONLY, kShards = Samplers::kCount;
#else
constexpr int kShard = 0, kShards = 1;
#endif

void draw(const Work& work, ParallelFor) {
  if (!draw_in_shard<kShard, kShards>(work, nullptr, Samplers{},
                                      std::make_index_sequence<Samplers::kCount>{})) {
    throw std::invalid_argument("invalid constants");
  }
}

extern const Target kTarget;
const Target kTarget{
    "cuda_on_host", Samplers::kSignatures, Samplers::kCount, size_of, nullptr, draw};

}  // namespace torchrand::cuda_on_host
