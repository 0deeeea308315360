// Making a device current. This library's runtime is not torch's, but the two share the driver's
// current context, which is where each reads its current device from.
#pragma once

#include <dlfcn.h>

#include <stdexcept>

namespace torchrand::TR_TARGET {

// The driver's functions for the thread's current context, which is null until one is set. They are
// looked up at first use, so that the library also loads where there is no driver.
struct Contexts {
  int (*get)(void**);
  int (*set)(void*);

  Contexts() {
    void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) throw std::runtime_error("torchrand: the NVIDIA driver does not load");
    get = reinterpret_cast<decltype(get)>(dlsym(driver, "cuCtxGetCurrent"));
    set = reinterpret_cast<decltype(set)>(dlsym(driver, "cuCtxSetCurrent"));
  }
};

// Makes a device current for its own lifetime. It then restores the context and not the device,
// since cudaSetDevice would create a context on a device that had none.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    int current = -1;
    // This fails only if the driver has not started, and then there is no context.
    if (contexts().get(&before_) != 0) before_ = nullptr;
    if (before_) check(cudaGetDevice(&current));
    switched_ = current != device;
    if (switched_) check(cudaSetDevice(device));
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    if (switched_) contexts().set(before_);
  }

 private:
  static const Contexts& contexts() {
    static const Contexts found;
    return found;
  }

  void* before_ = nullptr;
  bool switched_;
};

}  // namespace torchrand::TR_TARGET
