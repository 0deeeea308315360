// Runs draws on torch's threads, and takes default keys from its generator. Only libtorch's stable
// ABI is used, so that one build serves every supported torch.
#define TORCH_TARGET_VERSION 0x020A000000000000  // torch 2.10
#include "ops/cpu.h"

#include <sys/mman.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>

#include <atomic>

namespace torchrand::cpu {
namespace {

std::atomic<const Target*> chosen{usable_targets()[0]};
AtenTensorHandle drawn;  // where default keys are drawn, by the thread that holds the GIL

const Target& portable() {
  static const Target* const last = [] {
    const Target* const* each = usable_targets();
    while (each[1]) ++each;
    return *each;
  }();
  return *last;
}

// Every target gives the same bits. A handful of elements would leave most lanes idle, and some
// CPUs stall for tens of microseconds when their wide vector units wake up.
const Target& target_for(const Work& work) {
  const bool is_tiny = work.axes == 2 && work.axis[0].size * work.axis[1].size <= 16;
  return is_tiny ? portable() : target();
}

}  // namespace

const Target& target() { return *chosen; }
void use_target(const Target& target) { chosen = &target; }

int sampler_named(std::string_view name, bool wide) {
  return find_sampler({target().signatures, size_t(target().samplers)}, name, wide);
}

void prepare_default_key() {
  const int64_t size = 2, stride = 1;
  require(aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_int64(),
                                   aoti_torch_device_type_cpu(), -1, &drawn) == AOTI_TORCH_SUCCESS,
          "torch gave no tensor");
}

Key default_key() {
  const int64_t size = 2;
  void* data = nullptr;
  require(
      aoti_torch_cpu_randint_low_out(drawn, INT64_MIN, INT64_MAX, &size, 1) == AOTI_TORCH_SUCCESS &&
          aoti_torch_get_data_ptr(drawn, &data) == AOTI_TORCH_SUCCESS,
      "torch's default generator gave no key");
  return aligned_key(data);
}

Key aligned_key(const void* integers) {
  const auto* halves = static_cast<const uint64_t*>(integers);
  return {halves[0] & ~uint64_t{7}, halves[1] & ~uint64_t{7}};
}

void on_pool(int64_t count, int64_t grain, Task task, const void* context) {
  if (count <= grain) return task(0, count, context);
  torch::stable::parallel_for(0, count, grain,
                              [&](int64_t begin, int64_t end) { task(begin, end, context); });
}

// A large tensor's first touch costs more in page faults than in sampling, unless its pages are
// huge. The advice may be ignored.
void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const auto begin = reinterpret_cast<uintptr_t>(data);
  const uintptr_t from = (begin + kHuge - 1) & -kHuge, to = (begin + bytes) & -kHuge;
  if (to > from + kHuge) madvise(reinterpret_cast<void*>(from), to - from, MADV_HUGEPAGE);
#endif
}

int64_t first_invalid(const Request& request) {
  Request scan{};
  std::copy_n(request.params, kMaxParams, scan.params);
  const std::vector<int64_t> sizes = broadcast_shape(request.params);
  if (count_of(sizes) == 0) return -1;
  const std::vector<int64_t> strides = contiguous_strides(sizes);
  scan.sampler = request.sampler;
  scan.out = {nullptr, request.out.dtype, sizes, strides};
  const Work work = describe(scan);
  return target_for(work).find_invalid(work, on_pool);
}

bool are_constants_valid(const Work& work) { return portable().find_invalid(work, on_pool) < 0; }

void draw(const Work& work) {
  int64_t dense = 1;
  for (int i = 0; i < work.axes && work.axis[i].stride[kOut] == dense; ++i) {
    dense *= work.axis[i].size;
  }
  advise_huge_pages(work.data[kOut], dense * target().size_of(work.dtype[kOut]));
  target_for(work).draw(work, on_pool);
}

void update(const ListUpdate& list) {
  std::vector<int64_t> starts{0};
  for (int64_t i = 0; i < list.count; ++i) starts.push_back(starts.back() + list.tensors[i].size);
  in_parallel(starts.back(), 1 + list.shared.terms, [&](int64_t begin, int64_t end) {
    auto i = std::ranges::upper_bound(starts, begin) - starts.begin() - 1;
    for (; starts[i] < end; ++i) {
      const TensorUpdate& tensor = list.tensors[i];
      const int64_t from = std::max<int64_t>(begin - starts[i], 0);
      target_for(tensor.work).update(list, tensor, from, std::min(end - starts[i], tensor.size));
    }
  });
}

void attend(const AttentionWork& work) {
  const AttentionHost host{int(torch::stable::get_num_threads()), on_pool,
                           [](int64_t bytes) { return std::aligned_alloc(64, bytes); }};
  if (!target().attend(work, host)) throw std::bad_alloc();
}

void draw_serially(const Work& work) {
  target_for(work).draw(work, [](int64_t count, int64_t, Task task, const void* context) {
    task(0, count, context);
  });
}

}  // namespace torchrand::cpu
