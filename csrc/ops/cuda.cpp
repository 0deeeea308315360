// The CUDA library's private operator. torchrand/_native.py defines its schema.
#include <torch/csrc/stable/accelerator.h>

#include "cuda/shards.h"
#include "ops/tensors.h"

namespace torchrand {
namespace {

bool draw(std::string name, Tensor out, Tensor key, std::vector<Tensor> tensors,
          std::vector<double> numbers, std::vector<int64_t> whole, std::vector<int64_t> start) {
  require(out.is_cuda(), "a tensor is not on the result's device");
  const Work work =
      describe(request_of(cuda::samplers(), name, out, key, tensors, numbers, whole, start));
  if (out.numel() == 0) return true;

  const int device = out.get_device_index();
  const torch::stable::accelerator::DeviceGuard guard(device);
  cuda::use_device(device);
  void* stream = nullptr;
  require(aoti_torch_get_current_cuda_stream(device, &stream) == AOTI_TORCH_SUCCESS,
          "torch has no current CUDA stream");

  using cuda::draw_shard;
  constexpr bool (*kShards[])(const Work&, void*) = {draw_shard<0>, draw_shard<1>, draw_shard<2>,
                                                     draw_shard<3>};
  static_assert(std::size(kShards) == cuda::kShards);
  return kShards[work.sampler % cuda::kShards](work, stream);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torchrand, CUDA, library) { library.impl("_draw", TORCH_BOX(&draw)); }

}  // namespace torchrand
