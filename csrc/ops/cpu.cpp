// The CPU library's private operators. torchrand/_native.py defines their schemas.
#include <sys/mman.h>

#include <atomic>

#include "cpu/target.h"
#include "ops/packed.h"
#include "ops/tensors.h"

namespace torchrand {
namespace {

std::atomic<const Target*> chosen{usable_targets()[0]};

std::span<const Signature> samplers() {
  const Target* target = chosen;
  return {target->signatures, size_t(target->samplers)};
}

void on_pool(int64_t count, int64_t grain, Task task, const void* context) {
  if (count <= grain) return task(0, count, context);
  torch::stable::parallel_for(0, count, grain,
                              [&](int64_t begin, int64_t end) { task(begin, end, context); });
}

// A large tensor's first touch costs more in page faults than in sampling, unless its pages are
// huge. The advice may be ignored.
void advise_huge_pages([[maybe_unused]] const Work& work) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  const int element_size = chosen.load()->size_of(work.dtype[kOut]);
  int64_t dense = 1;
  for (int i = 0; i < work.axes && work.axis[i].stride[kOut] == dense; ++i) {
    dense *= work.axis[i].size;
  }
  const auto begin = reinterpret_cast<uintptr_t>(work.data[kOut]);
  const uintptr_t from = (begin + kHuge - 1) & -kHuge, to = (begin + dense * element_size) & -kHuge;
  if (to > from + kHuge) madvise(reinterpret_cast<void*>(from), to - from, MADV_HUGEPAGE);
#endif
}

// The row-major index, in the parameters' broadcast shape, of the first invalid ones; or -1.
int64_t first_invalid(int sampler, DType dtype, const View* params) {
  Request request{};
  std::vector<int64_t> sizes;
  for (int i = 0; i < kMaxParams; ++i) {
    const Extents own = (request.params[i] = params[i]).sizes;
    if (own.size() > sizes.size()) sizes.insert(sizes.begin(), own.size() - sizes.size(), 1);
    for (size_t back = 1; back <= own.size(); ++back) {
      if (own[own.size() - back] != 1) sizes[sizes.size() - back] = own[own.size() - back];
    }
  }
  if (count_of(sizes) == 0) return -1;
  std::vector<int64_t> strides(sizes.size(), 1);
  for (int i = int(sizes.size()) - 1; i > 0; --i) strides[i - 1] = strides[i] * sizes[i];
  request.sampler = sampler;
  request.out = {nullptr, dtype, sizes, strides};
  return chosen.load()->find_invalid(describe(request), on_pool);
}

int64_t find_invalid(std::string name, std::vector<Tensor> tensors, ScalarType type) {
  const int sampler = find_sampler(samplers(), name, type == ScalarType::Double);
  require(int(tensors.size()) == samplers()[sampler].params, "wrong number of parameters");
  View params[kMaxParams];
  for (size_t i = 0; i < tensors.size(); ++i) {
    params[i] = param_of(tensors[i], samplers()[sampler].param);
  }
  return first_invalid(sampler, dtype_of(type), params);
}

bool accepts(const Request& request) {
  return first_invalid(request.sampler, request.out.dtype, request.params) < 0;
}

// Writes nothing, and gives false, if the parameters are invalid.
bool run(const Request& request) {
  const Work work = describe(request);
  require(!work.segments || work.segments == (work.axis[0].size + kTile - 1) / kTile,
          "malformed race");
  if (!accepts(request)) return false;
  if (count_of(request.out.sizes) == 0) return true;
  advise_huge_pages(work);
  chosen.load()->draw(work, on_pool);
  return true;
}

bool draw(std::string name, Tensor out, Tensor key, std::vector<Tensor> tensors,
          std::vector<double> numbers, std::vector<int64_t> whole, std::vector<int64_t> start) {
  return run(request_of(samplers(), name, out, key, tensors, numbers, whole, start));
}

int64_t dtype_code(ScalarType type) { return int64_t(dtype_of(type)); }
int64_t race_segment() { return kTile; }

// The names of the usable targets, the best first, with spaces between.
std::string cpu_targets() {
  std::string names;
  for (auto* target = usable_targets(); *target; ++target) names.append((*target)->name) += ' ';
  return names;
}

void use_cpu_target(std::string name) {
  auto* target = usable_targets();
  while (*target && name != (*target)->name) ++target;
  require(*target, "this CPU cannot run that target");
  chosen = *target;
}

// No exception may reach ctypes. The caller goes to _draw instead, which throws it again.
int with_packed(const int64_t* description, const uint64_t* values, bool (*use)(const Request&)) {
  try {
    return use(Unpacker(description, values).request(samplers()));
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" int torchrand_accepts(const int64_t* description, const uint64_t* values) {
  return with_packed(description, values, accepts);
}
extern "C" int torchrand_draw(const int64_t* description, const uint64_t* values) {
  return with_packed(description, values, run);
}
#pragma GCC visibility pop

STABLE_TORCH_LIBRARY_IMPL(torchrand, CPU, library) {
  library.impl("_draw", TORCH_BOX(&draw));
  library.impl("_find_invalid", TORCH_BOX(&find_invalid));
}

STABLE_TORCH_LIBRARY_IMPL(torchrand, CompositeExplicitAutograd, library) {
  library.impl("_dtype_code", TORCH_BOX(&dtype_code));
  library.impl("_race_segment", TORCH_BOX(&race_segment));
  library.impl("_cpu_targets", TORCH_BOX(&cpu_targets));
  library.impl("_use_cpu_target", TORCH_BOX(&use_cpu_target));
}

}  // namespace torchrand
