// The CUDA library, if there is one, and the devices that it has code for.
#pragma once

#include "ops/python.h"
// Python's header comes first.
#include "ops/gpu.h"

namespace torchrand::python {

class Gpus {
 public:
  // `serves` is a Python function of a device's index. It is kept for good.
  void use(const Gpu* library, PyObject* serves) {
    library_ = library, serves_ = Py_NewRef(serves);
    answers_.clear();
  }

  // The library if it can launch on this device, or null. Python is asked at a device's first draw,
  // since asking at import would start CUDA, which a process that forks must not do.
  const Gpu* serving(int device) {
    if (!library_) return nullptr;
    if (size_t(device) >= answers_.size()) answers_.resize(device + 1);
    if (!answers_[device]) answers_[device] = call(serves_, integer(device)) == Py_True;
    return *answers_[device] ? library_ : nullptr;
  }

 private:
  const Gpu* library_ = nullptr;
  PyObject* serves_ = nullptr;
  std::vector<std::optional<bool>> answers_;
};

}  // namespace torchrand::python
