// What the CUDA library offers to the entry. The entry is handed its address, and does not link to
// it, so that one wheel also imports beside a torch that has no CUDA.
#pragma once

#include "core/work.h"

namespace torchrand {

// A stream is the driver's, and so means the same to torch's runtime and to the library's.
struct Stream {
  int device;
  void* handle;  // null for the device's default stream
};

// Each leaves the thread's current device as it found it.
struct Gpu {
  bool (*is_capturing)(Stream);
  // The work must not be empty, and any constant parameters must be valid.
  void (*launch)(const Work&, Stream);
  void (*update)(const ListUpdate&, Stream);
};

}  // namespace torchrand
