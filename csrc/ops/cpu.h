// Running a Work on the CPU, with torch's threads and its default generator. This is the only part
// of the entry that calls libtorch.
#pragma once

#include "cpu/target.h"
#include "ops/layout.h"

namespace torchrand::cpu {

// The instruction set in use, which is the best that this CPU has until another is chosen.
const Target& target();
void use_target(const Target& target);

// The index of the sampler with this name. Of two, `wide` picks the one for float64.
int sampler_named(std::string_view name, bool wide = false);

// A key from torch's default CPU generator, as docs/stream.md defines it. The caller must hold the
// GIL, and must once have called the first of these, outside inference mode.
void prepare_default_key();
Key default_key();
// The key that two random 64-bit integers make.
Key aligned_key(const void* integers);

// The row-major index, in the parameters' broadcast shape, of the first invalid ones; or -1.
int64_t first_invalid(const Request& request);
// The same question for work whose parameters are all numbers.
bool are_constants_valid(const Work& work);

// The parameters must be valid, and the result not empty.
void draw(const Work& work);
// The same on the calling thread alone, for use inside in_parallel.
void draw_serially(const Work& work);

// The threads share the whole list, as if its tensors lay end to end.
void update(const ListUpdate& list);

void attend(const AttentionWork& work);

void advise_huge_pages(void* data, int64_t bytes);

void on_pool(int64_t count, int64_t grain, Task task, const void* context);

// Calls visit(begin, end) on pieces of [0, count), where each item costs about `cost` elements.
template <class Visit>
void in_parallel(int64_t count, int64_t cost, const Visit& visit) {
  const Task task = [](int64_t begin, int64_t end, const void* context) {
    (*static_cast<const Visit*>(context))(begin, end);
  };
  on_pool(count, std::max<int64_t>(32768 / std::max<int64_t>(cost, 1), 1), task, &visit);
}

}  // namespace torchrand::cpu
