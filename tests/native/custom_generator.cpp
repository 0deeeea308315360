// A generator with kernels of its own, as Opacus's secure one has. Its noise is always 42.
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace {

struct Constant : c10::GeneratorImpl {
  Constant()
      : GeneratorImpl(c10::Device(c10::kCPU),
                      c10::DispatchKeySet(c10::DispatchKey::CustomRNGKeyId)) {}
  void set_current_seed(uint64_t) override {}
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  uint64_t current_seed() const override { return 0; }
  uint64_t seed() override { return 0; }
  void set_state(const c10::TensorImpl&) override {}
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return {}; }
  Constant* clone_impl() const override { return new Constant; }
};

at::Tensor& normal_(at::Tensor& self, double, double, std::optional<at::Generator>) {
  return self.fill_(42);
}

// The operator through which torchrand would take a key.
at::Tensor& random_(at::Tensor& self, int64_t, std::optional<int64_t>,
                    std::optional<at::Generator>) {
  return self.fill_(42);
}

}  // namespace

TORCH_LIBRARY(custom_generator, library) {
  library.def("make() -> Generator?", [] { return at::make_generator<Constant>(); });
}

TORCH_LIBRARY_IMPL(aten, CustomRNGKeyId, library) {
  library.impl("normal_", normal_);
  library.impl("random_.from", random_);
}
