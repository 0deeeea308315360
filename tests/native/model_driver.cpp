// A model of NVIDIA's driver, to be built as libcuda.so.1. It has the version DRIVER_VERSION, and a
// GPU for each of CAPABILITIES. The runtime's two calls for devices are modelled too, so that the
// real OnDevice can run.
#include <cstdint>
#include <iterator>

#pragma GCC visibility push(default)
extern "C" {

constexpr int kCapabilities[] = {CAPABILITIES};
int started = 0;
int contexts = 0;      // a bit for each device whose primary context has been created
intptr_t current = 0;  // a context is 0 for none, or else its device plus 1, and any multiple of 16

int cuInit(unsigned) { return started = 1, 0; }
int cuDriverGetVersion(int* version) { return *version = DRIVER_VERSION, 0; }
int cuDeviceGetCount(int* count) { return *count = std::size(kCapabilities), 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceComputeCapability(int* major, int* minor, int device) {
  return *major = kCapabilities[device] / 10, *minor = kCapabilities[device] % 10, 0;
}
int cuCtxGetCurrent(void** context) { return *context = reinterpret_cast<void*>(current), 0; }
int cuCtxSetCurrent(void* context) { return current = reinterpret_cast<intptr_t>(context), 0; }

intptr_t context_inside(int device);
}
#pragma GCC visibility pop

#define TR_TARGET model
namespace torchrand::model {
void check(int) {}
int cudaGetDevice(int* device) { return *device = current ? int(current % 16) - 1 : 0, 0; }
int cudaSetDevice(int device) { return contexts |= 1 << device, current = device + 1, 0; }
}  // namespace torchrand::model

#include "cuda/context.h"

intptr_t context_inside(int device) {
  const torchrand::model::OnDevice guard(device);
  return current;
}
