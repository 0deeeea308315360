// The CUDA kernels of shard TR_SHARD.
#include "cuda/device.h"
// The platform comes first.
#include "cuda/driver.h"
#include "cuda/shards.h"

namespace torchrand::cuda {

template <int Shard>
bool draw_shard(const Work& work, void* stream) {
  return draw_in_shard<Shard, kShards>(work, stream, Samplers{},
                                       std::make_index_sequence<Samplers::kCount>{});
}
template bool draw_shard<TR_SHARD>(const Work&, void*);

}  // namespace torchrand::cuda
