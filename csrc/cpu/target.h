// What each instruction set's build of target.cpp offers. Like work.h, it defines no function.
#pragma once

#include "core/attention_work.h"

namespace torchrand {

constexpr int kTile = 1024;  // the most elements in a tile, and the classes in an argmax's segment

// Calls task(begin, end, context) on pieces of [0, count), of at least `grain` where possible.
using Task = void (*)(int64_t begin, int64_t end, const void* context);
using ParallelFor = void (*)(int64_t count, int64_t grain, Task task, const void* context);

// What attention needs of its caller. It gives its memory back with free().
struct AttentionHost {
  int threads;
  ParallelFor parallel_for;
  void* (*allocate)(int64_t bytes);  // aligned to 64, or null
};

struct Target {
  const char* name;
  const Signature* signatures;
  int samplers;

  int (*size_of)(DType);
  // The least position at which the parameters are invalid, or -1. It reads nothing but them.
  int64_t (*find_invalid)(const Work&, ParallelFor);
  // For valid parameters only.
  void (*draw)(const Work&, ParallelFor);
  // On this thread. Ranges of elements that make up the tensor are rounded to whole tiles that do.
  void (*update)(const ListUpdate&, const TensorUpdate&, int64_t begin, int64_t end);
  // One pass. It returns false if it got no memory. No result depends on the number of threads.
  bool (*attend)(const AttentionWork&, const AttentionHost&);
};

// The targets that this CPU can run, the best first, and then null.
const Target* const* usable_targets();

}  // namespace torchrand
