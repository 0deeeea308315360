// Stands in for the CUDA runtime, and is linked with the objects that nvcc made of the library. So
// the library's own code chooses each kernel and its geometry, and the kernel's PTX then runs here.
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <utility>

#include "cpu/portable.h"
#include "cpu/target.h"
#include "machine.h"
#include "ops/gpu.h"

extern "C" torchrand::Gpu torchrand_gpu;  // the library's one export
namespace torchrand::cuda {
extern int64_t resident_threads;
}

namespace {

using namespace torchrand;

struct Dim3 {
  unsigned x, y, z;
};

struct Runtime {
  std::string text;
  std::map<const void*, std::string> names;
  std::map<std::string, ptx::Program> programs;
  std::vector<ptx::Region> tensors;
  Dim3 grid, block;
  void* stream;
};
Runtime& runtime() {  // nvcc's objects register their kernels before main
  static Runtime one;
  return one;
}

// The bytes from each operand's first element to its last.
std::vector<ptx::Region> bounds_of(const Work& work, bool takes_argmax) {
  std::vector<ptx::Region> regions;
  for (int k = 0; k < kOperands; ++k) {
    int64_t last = k == kKey ? work.key_gap : k == kOut && takes_argmax ? 2 * work.segments - 1 : 0;
    for (int i = 0; i < work.axes; ++i) last += (work.axis[i].size - 1) * work.axis[i].stride[k];
    const auto begin = uintptr_t(work.data[k]);
    if (begin)
      regions.push_back({begin, begin + (last + 1) * portable::size_of(work.dtype[k]), k == kOut});
  }
  return regions;
}

void launch(const Work& work, Stream stream) {
  const bool takes_argmax = work.segments && work.axis[0].stride[kOut] == 0;
  runtime().tensors = bounds_of(work, takes_argmax);
  torchrand_gpu.launch(work, stream);
}

void update(const ListUpdate& list, Stream stream) {
  std::vector<ptx::Region>& all = runtime().tensors = {};
  const auto add = [&](const void* data, int64_t bytes) {
    all.push_back({uintptr_t(data), uintptr_t(data) + bytes, false});
  };
  for (int64_t i = 0; i < list.count; ++i) {
    std::vector<ptx::Region> own = bounds_of(list.tensors[i].work, false);
    constexpr size_t kFirstMoment = 3;  // AdamW writes its moments as well as its weights
    for (size_t k = kFirstMoment; k < own.size(); ++k) own[k] = {own[k].begin, own[k].end, true};
    all.insert(all.end(), own.begin(), own.end());
    if (list.shared.terms) add(list.tensors[i].own.term_keys, list.shared.terms * sizeof(Key));
  }
  add(list.shared.scales, list.shared.terms * sizeof(double));
  torchrand_gpu.update(list, stream);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {
// What tests set, and what they read of the last launch.
struct Emulator {
  int order, capturing, launches, device;
  void* stream;
  char kernel[1024];
  int64_t blocks, threads;
} emulator;

Gpu emulated_gpu{[](Stream stream) { return torchrand_gpu.is_capturing(stream); }, launch, update};

void load_ptx(const char* path) {
  std::stringstream text;
  text << std::ifstream(path).rdbuf();
  runtime().text = text.str(), runtime().programs.clear();
}
}

// For tests/native/fuzz.cpp. Successive draws take each order of threads. Most are told that the
// GPU is tiny, so that each thread loops over several groups. A kernel's name is printed when it
// first runs.
namespace torchrand::emulated {
static void draw_for_fuzzer(const Work& work, ParallelFor) {
  if (runtime().text.empty()) load_ptx(std::getenv("PTX"));
  const size_t known_kernels = runtime().programs.size();
  const bool is_long = work.axis[0].size > 1 << 20;
  emulator.order = is_long ? int(ptx::Order::kLockstep) : emulator.launches % 3;
  cuda::resident_threads = emulator.launches % 5 ? 16 : 1 << 18;
  launch(work, {});
  if (runtime().programs.size() > known_kernels) std::printf("ran %s\n", emulator.kernel);
}

extern const Target kTarget;
const Target kTarget{"emulated", nullptr, 0, nullptr, nullptr, draw_for_fuzzer, nullptr, nullptr};
}  // namespace torchrand::emulated
#pragma GCC visibility pop

extern "C" {

int __cudaLaunchKernel(const void* function, Dim3 grid, Dim3 block, void** arguments, size_t,
                       void* stream) {
  Runtime& all = runtime();
  const std::string& name = all.names.at(function);
  ptx::require(grid.x > 0 && grid.y * grid.z * block.y * block.z == 1, "invalid configuration");
  ++emulator.launches;
  emulator.stream = stream;
  emulator.blocks = grid.x, emulator.threads = block.x;
  std::snprintf(emulator.kernel, sizeof emulator.kernel, "%s", name.c_str());
  const auto order = ptx::Order(emulator.order);
  ptx::Machine machine(all.programs.try_emplace(name, all.text, name).first->second, arguments,
                       block.x, all.tensors, order);
  // Of a draw of billions of elements, only the end is run.
  const int64_t first = grid.x < 1 << 16 ? 0 : grid.x - 32;
  for (int64_t i = first; i < grid.x; ++i)
    machine.run_block(order == ptx::Order::kBackward ? grid.x - 1 - i + first : i);
  return 0;
}

// Before CUDA 13, nvcc calls this in place of __cudaGetKernel and __cudaLaunchKernel.
int cudaLaunchKernel(const void* function, Dim3 grid, Dim3 block, void** arguments, size_t,
                     void* stream) {
  return __cudaLaunchKernel(function, grid, block, arguments, 0, stream);
}
int __cudaGetKernel(const void** kernel, const void* function) { return *kernel = function, 0; }

unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t, void* stream) {
  return runtime().grid = grid, runtime().block = block, runtime().stream = stream, 0;
}
int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared, void** stream) {
  *grid = runtime().grid, *block = runtime().block, *shared = 0, *stream = runtime().stream;
  return 0;
}
void __cudaRegisterFunction(void**, const void* function, const char* name, ...) {
  runtime().names[function] = name;
}
void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}

int cudaGetLastError() { return 0; }
const char* cudaGetErrorString(int) { return "an invalid configuration"; }
int cudaGetDevice(int* device) { return *device = emulator.device, 0; }
int cudaSetDevice(int device) { return emulator.device = device, 0; }
int cudaStreamIsCapturing(void*, int* status) { return *status = emulator.capturing, 0; }

// The library looks up two functions of the driver's. Here they fail, as before it has started.
void* __wrap_dlopen(const char*, int) { return &emulator; }
void* __wrap_dlsym(void*, const char*) {
  return reinterpret_cast<void*>(+[](void*) { return 1; });
}
}
