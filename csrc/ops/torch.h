// torch, as seen from Python's side. Tensors are read through DLPack's table of C functions, which
// unlike torch's own bindings is the same in every version. All else is asked of Python callables.
#pragma once

#include "ops/python.h"
// Python's header comes first.
#include <ATen/dlpack.h>

#include "ops/cpu.h"
#include "ops/gpu.h"

namespace torchrand::python {

using DTypeSet = uint32_t;
constexpr DTypeSet set_of(DType dtype) { return 1u << int(dtype); }

class Torch {
 public:
  // `names` is the namespace that torchrand/_kernels/native.py makes. It is kept for good.
  explicit Torch(PyObject* names) : names_(Py_NewRef(names)) {
    if (!exchange_) throw Error{};
    require(exchange_->header.version.major == DLPACK_MAJOR_VERSION,
            "this torch has another major version of DLPack: rebuild torchrand");
    const Object module(PyImport_ImportModule("torch"));
    for (int i = 0; i < kDTypes; ++i) {
      dtypes_[i] = Object(PyObject_GetAttrString(module, kNamedDTypes[i].name)).release();
    }
  }

  // Whether this thread has a torchrand.record open.
  static inline thread_local bool is_recording = false;

  // Whether a tracer, mode, transform, profiler or record would miss a draw that skipped Python.
  bool is_watched() const {
    if (is_recording) return true;
    for (Py_ssize_t i = 0, count = PyTuple_Size(watchers_); i < count; ++i) {
      if (PyObject_IsTrue(Object(PyObject_CallNoArgs(PyTuple_GetItem(watchers_, i))))) return true;
    }
    return Object(PyObject_GetAttr(profiler_, is_profiling_)) == Py_True ||
           PyLong_AsLong(Object(PyObject_GetAttr(forward_mode_, forward_level_))) >= 0;
  }

  // Whether this thread is in a forward or a recomputation that torchrand/_sources/replay.py
  // follows.
  static inline thread_local bool is_in_region = false;

  // The same, or inside an autograd Function's forward, for which torch turns forward-mode AD off.
  bool may_be_replayed() const {
    return is_in_region || (call(is_forward_grad_enabled_) == Py_False &&
                            call(is_inference_mode_enabled_) == Py_False);
  }

  bool is_tensor(PyObject* object) const {
    return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_));
  }
  // Whether it is a Tensor or a Parameter, and no other subclass.
  bool is_plain(PyObject* object) const {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    return type == tensor_ || type == parameter_;
  }

  bool is_on_cpu_or_gpu(PyObject* tensor) const {
    return Object(PyObject_GetAttr(tensor, is_cpu_)) == Py_True ||
           Object(PyObject_GetAttr(tensor, is_cuda_)) == Py_True;
  }
  bool needs_gradient(PyObject* tensor) const {
    return Object(PyObject_GetAttr(tensor, requires_grad_)) == Py_True &&
           call(is_grad_enabled_) == Py_True;
  }
  bool may_change(PyObject* tensor) const {
    return ask(tensor, is_inference_) == Py_False || call(is_inference_mode_enabled_) == Py_True;
  }
  void note_changes(PyObject* tensors) const { call(increment_version_, tensors); }
  void note_change(PyObject* tensor) const { note_changes(Object(PyTuple_Pack(1, tensor))); }

  // The function that takes a key from a generator of this type, or null.
  PyObject* key_taker(PyObject* generator) const {
    return PyDict_GetItem(key_takers_, reinterpret_cast<PyObject*>(Py_TYPE(generator)));
  }

  // The same for a source that gives a key for each row.
  PyObject* batch_taker(PyObject* source) const {
    return PyDict_GetItem(batch_takers_, reinterpret_cast<PyObject*>(Py_TYPE(source)));
  }

  bool read_dtype(PyObject* object, DType& dtype) const {
    const auto found = std::find(dtypes_, dtypes_ + kDTypes, object) - dtypes_;
    return dtype = DType(found), found < kDTypes;
  }
  bool read_default_dtype(DType& dtype) const { return read_dtype(call(default_dtype_), dtype); }

  // Whether a `device` argument names the CPU. None does unless the default tensor type is CUDA's.
  bool is_cpu(PyObject* device) const {
    if (device == Py_None) return is_cpu(call(default_device_));
    if (PyUnicode_CheckExact(device)) return PyUnicode_CompareWithASCIIString(device, "cpu") == 0;
    return Py_TYPE(device) == Py_TYPE(cpu_) && PyObject_RichCompareBool(device, cpu_, Py_EQ) == 1;
  }

  // Whether the GPU of this index is the current one. It is false if torch cannot start CUDA.
  bool is_current_gpu(int index) const {
    const Object current = try_call(current_gpu_);
    return current != Py_None && PyLong_AsLong(current) == index;
  }
  // Whether a `device` argument is one of the usual ways to name the current GPU.
  bool names_current_gpu(PyObject* device) const {
    if (!PyUnicode_CheckExact(device) && Py_TYPE(device) != Py_TYPE(cpu_)) return false;
    PyObject* const index = PyDict_GetItem(gpu_indices_, device);
    if (index == Py_None) return try_call(current_gpu_) != Py_None;  // which starts CUDA
    return index && is_current_gpu(int(PyLong_AsLong(index)));
  }

  Stream current_stream(int device) const {
    Stream stream{device, nullptr};
    if (exchange_->current_work_stream(kDLCUDA, device, &stream.handle)) throw Error{};
    return stream;
  }

  // These three give None where torch raises. Python's checks then say why.
  Object empty_on_cpu(Extents sizes, Extents strides, DType dtype) const {
    return try_call(empty_on_cpu_, tuple_of(sizes), tuple_of(strides), dtypes_[int(dtype)]);
  }
  Object empty_on_current_gpu(Extents sizes, Extents strides, DType dtype) const {
    return try_call(empty_on_gpu_, tuple_of(sizes), tuple_of(strides), dtypes_[int(dtype)]);
  }
  // With a tensor `like`, the result has its layout.
  Object empty(Extents sizes, DType dtype, PyObject* device, PyObject* like) const {
    return try_call(empty_, like ? Object(Py_NewRef(like)) : tuple_of(sizes), dtypes_[int(dtype)],
                    device);
  }

  // While a kernel of ours stands over aten::random_, that leads to Python and not to torch's
  // generator. Default keys then come from `kernel`, which is torch's own. None restores the usual
  // way.
  void use_key_kernel(PyObject* kernel) {
    Py_XDECREF(std::exchange(key_kernel_, kernel == Py_None ? nullptr : Py_NewRef(kernel)));
  }

  std::optional<Key> default_cpu_key() const {
    if (!key_kernel_) return cpu::default_key();
    const Object kernel(Py_NewRef(key_kernel_));  // other threads may run during the call
    const int64_t size[] = {2}, stride[] = {1};
    const Object drawn = empty_on_cpu(size, stride, DType::kInt64);
    Argument halves;
    if (!read_new(drawn, set_of(DType::kInt64), halves)) return {};
    call(kernel, drawn, integer(INT64_MIN), integer(INT64_MAX));
    return cpu::aligned_key(halves.data);
  }

  // Takes a tensor that torch has only just allocated, and which is therefore plain memory.
  bool read_new(PyObject* object, DTypeSet dtypes, Argument& tensor) const {
    DLTensor read;
    if (!is_tensor(object)) return false;
    if (exchange_->dltensor_from_py_object_no_sync(object, &read)) return PyErr_Clear(), false;
    int dtype = kDTypes - 1;
    while (dtype >= 0 && (kNamedDTypes[dtype].code != read.dtype.code ||
                          kNamedDTypes[dtype].bits != read.dtype.bits)) {
      --dtype;
    }
    if (dtype < 0 || read.dtype.lanes != 1 || !(dtypes & set_of(DType(dtype)))) return false;
    if (read.device.device_type != kDLCPU && read.device.device_type != kDLCUDA) return false;
    tensor.device = read.device.device_type == kDLCPU ? kCpu : read.device.device_id;
    tensor.dtype = DType(dtype);
    tensor.sizes = {read.shape, size_t(read.ndim)};
    tensor.strides = {read.strides, size_t(read.ndim)};
    tensor.data = read.data ? static_cast<char*>(read.data) + read.byte_offset : nullptr;
    return tensor.data || count_of(tensor.sizes) == 0;
  }

  // Takes any tensor whose values are what its memory holds. DLPack says nothing of a negated view,
  // nor of a storage that was shrunk or freed, as FSDP does.
  bool read(PyObject* object, DTypeSet dtypes, Argument& tensor) const {
    // DLPack takes milliseconds to refuse a tensor, so the usual kinds with no memory go first.
    // Asking for the storage of a lazy tensor, which has none, would crash.
    if (!is_tensor(object) || !is_on_cpu_or_gpu(object)) return false;
    PyObject* const found = PyObject_CallMethodObjArgs(object, untyped_storage_, nullptr);
    if (!found) return PyErr_Clear(), false;
    const Object storage(found);
    if (!read_new(object, dtypes, tensor)) return false;
    if (count_of(tensor.sizes) == 0) return true;
    const int64_t offset = integer_from(object, storage_offset_), end = offset + span_of(tensor);
    // A storage with no memory gives an address that is the offset alone.
    if (reinterpret_cast<intptr_t>(tensor.data) == offset * portable::size_of(tensor.dtype))
      return false;
    const int64_t bytes = integer_from(storage, nbytes_);
    return end <= bytes / portable::size_of(tensor.dtype) && ask(object, is_neg_) == Py_False;
  }

 private:
  struct NamedDType {
    const char* name;
    uint8_t code, bits;
  };
  // In the order of DType.
  static constexpr NamedDType kNamedDTypes[] = {
      {"bool", kDLBool, 8},
      {"uint8", kDLUInt, 8},
      {"int8", kDLInt, 8},
      {"uint16", kDLUInt, 16},
      {"int16", kDLInt, 16},
      {"uint32", kDLUInt, 32},
      {"int32", kDLInt, 32},
      {"uint64", kDLUInt, 64},
      {"int64", kDLInt, 64},
      {"float8_e4m3fn", kDLFloat8_e4m3fn, 8},
      {"float8_e4m3fnuz", kDLFloat8_e4m3fnuz, 8},
      {"float8_e5m2", kDLFloat8_e5m2, 8},
      {"float8_e5m2fnuz", kDLFloat8_e5m2fnuz, 8},
      {"float16", kDLFloat, 16},
      {"bfloat16", kDLBfloat, 16},
      {"float32", kDLFloat, 32},
      {"float64", kDLFloat, 64},
  };
  static constexpr int kDTypes = std::size(kNamedDTypes);

  PyObject* named(const char* name) const {
    return Object(PyObject_GetAttrString(names_, name)).release();
  }
  static PyObject* interned(const char* name) {
    return Object(PyUnicode_InternFromString(name)).release();
  }

  static Object ask(PyObject* object, PyObject* method) {
    return Object(PyObject_CallMethodObjArgs(object, method, nullptr));
  }
  static int64_t integer_from(PyObject* object, PyObject* method) {
    const int64_t value = PyLong_AsLongLong(ask(object, method));
    if (value == -1 && PyErr_Occurred()) throw Error{};
    return value;
  }
  template <class... Arguments>
  static Object try_call(PyObject* function, const Arguments&... arguments) {
    PyObject* result =
        PyObject_CallFunctionObjArgs(function, static_cast<PyObject*>(arguments)..., nullptr);
    if (!result && PyErr_ExceptionMatches(PyExc_Exception))
      PyErr_Clear(), result = Py_NewRef(Py_None);
    return Object(result);
  }

  PyObject* const names_;
  const DLPackExchangeAPI* const exchange_ = static_cast<DLPackExchangeAPI*>(
      PyCapsule_GetPointer(named("dlpack_exchange_api"), "dlpack_exchange_api"));
  PyObject* const tensor_ = named("tensor");
  PyObject* const parameter_ = named("parameter");
  PyObject* const cpu_ = named("cpu");
  PyObject* const watchers_ = named("watchers");
  PyObject* const profiler_ = named("profiler");
  PyObject* const is_profiling_ = named("is_profiling");
  PyObject* const forward_mode_ = named("forward_mode");
  PyObject* const forward_level_ = named("forward_level");
  PyObject* const is_grad_enabled_ = named("is_grad_enabled");
  PyObject* const is_forward_grad_enabled_ = named("is_forward_grad_enabled");
  PyObject* const is_inference_mode_enabled_ = named("is_inference_mode_enabled");
  PyObject* const increment_version_ = named("increment_version");
  PyObject* const default_dtype_ = named("default_dtype");
  PyObject* const default_device_ = named("default_device");
  PyObject* const empty_on_cpu_ = named("empty_on_cpu");
  PyObject* const empty_on_gpu_ = named("empty_on_gpu");
  PyObject* const current_gpu_ = named("current_gpu");
  PyObject* const gpu_indices_ = named("gpu_indices");
  PyObject* const empty_ = named("empty");
  PyObject* const key_takers_ = named("key_takers");
  PyObject* const batch_takers_ = named("batch_takers");
  PyObject* const requires_grad_ = interned("requires_grad");
  PyObject* const is_inference_ = interned("is_inference");
  PyObject* const is_cpu_ = interned("is_cpu");
  PyObject* const is_cuda_ = interned("is_cuda");
  PyObject* const is_neg_ = interned("is_neg");
  PyObject* const storage_offset_ = interned("storage_offset");
  PyObject* const untyped_storage_ = interned("untyped_storage");
  PyObject* const nbytes_ = interned("nbytes");
  PyObject* dtypes_[kDTypes];
  PyObject* key_kernel_ = nullptr;
};

}  // namespace torchrand::python
