// The CUDA kernels of shard TR_SHARD.
#include "cuda/device.h"
// The platform comes first.
#include "cuda/driver.h"
#include "cuda/shards.h"
#include "cuda/update_driver.h"

namespace torchrand::cuda {

template <int Shard>
bool draw_shard(const Work& work, void* stream) {
  return draw_in_shard<Shard, kShards>(work, stream, Samplers{},
                                       std::make_index_sequence<Samplers::kCount>{});
}
template bool draw_shard<TR_SHARD>(const Work&, void*);

template <int Shard>
void update_shard(const ListUpdate& list, void* stream) {
  if constexpr (Shard < 2) {
    with_update<std::conditional_t<Shard == 0, float, double>>(
        list.kind, [&]<class U>() { update_with<U>(list, stream); });
  }
}
template void update_shard<TR_SHARD>(const ListUpdate&, void*);

}  // namespace torchrand::cuda
