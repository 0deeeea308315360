// A stand-in for the CUDA library, whose one sampler is the real driver's float32 normal, run on
// the host. tests/gpu/test_entry_for_gpu.py hands it to the entry.
#include "host_device.h"
// The platform comes first.
#include "cuda/driver.h"
#include "ops/gpu.h"

#pragma GCC visibility push(default)
extern "C" {

int capturing = 0, last_device = -1;
void* last_stream = nullptr;

torchrand::Gpu torchrand_gpu{[](torchrand::Stream) { return capturing != 0; },
                             [](const torchrand::Work& work, torchrand::Stream stream) {
                               using namespace torchrand::cuda_on_host;
                               last_device = stream.device, last_stream = stream.handle;
                               if (!draw_with<Normal<float>>(work, nullptr))
                                 throw std::runtime_error("invalid constants");
                             }};
}
#pragma GCC visibility pop
