// The CUDA library's one export. nvcc compiles it, and it uses nothing of torch or Python.
#include "cuda/device.h"
// The platform comes first.
#include <utility>

#include "cuda/context.h"
#include "cuda/shards.h"
#include "ops/gpu.h"

namespace torchrand::cuda {

int64_t resident_threads = 1 << 18;

namespace {

bool is_capturing(Stream stream) {
  const OnDevice current(stream.device);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream.handle), &status));
  return status != cudaStreamCaptureStatusNone;
}

template <int... Shard>
bool draw_in_own_shard(const Work& work, void* stream, std::integer_sequence<int, Shard...>) {
  return ((work.sampler % kShards == Shard && draw_shard<Shard>(work, stream)) || ...);
}

void launch_work(const Work& work, Stream stream) {
  const OnDevice current(stream.device);
  if (!draw_in_own_shard(work, stream.handle, std::make_integer_sequence<int, kShards>{})) {
    throw std::invalid_argument("torchrand: invalid parameters");
  }
}

void launch_update(const ListUpdate& list, Stream stream) {
  const OnDevice current(stream.device);
  update_shard<0>(list, stream.handle), update_shard<1>(list, stream.handle);
}

}  // namespace

extern "C" {
__attribute__((visibility("default"))) Gpu torchrand_gpu{is_capturing, launch_work, launch_update};
}

}  // namespace torchrand::cuda
