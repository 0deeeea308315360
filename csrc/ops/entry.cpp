// The Python module torchrand._kernels._entry, through which every call reaches the kernels.
// torchrand/_kernels/_entry.pyi describes its functions.
#include "ops/draw_call.h"
// Python's header and the target come first.
#include "ops/attention_call.h"
#include "ops/children.h"
#include "ops/faults.h"
#include "ops/update_call.h"

namespace torchrand::python {
namespace {

using Arguments = std::span<PyObject* const>;

std::optional<Torch> torch;
Gpus gpus;

DType dtype_of(PyObject* object) {
  DType dtype;
  require(torch->read_dtype(object, dtype), "unsupported dtype");
  return dtype;
}

DTypeSet dtypes_of(PyObject* tuple) {
  require(PyTuple_Check(tuple), "dtypes come in a tuple");
  DTypeSet set = 0;
  for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); ++i)
    set |= set_of(dtype_of(PyTuple_GetItem(tuple, i)));
  return set;
}

PyObject* sampler(Arguments arguments) {
  require(arguments.size() == 4, "sampler takes 4 arguments");
  Sampler found = sampler_named(text_of(arguments[0]));
  found.result_dtypes = dtypes_of(arguments[1]), found.operand_dtypes = dtypes_of(arguments[2]);
  if (arguments[3] != Py_None) found.default_dtype = dtype_of(arguments[3]);
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(&found), sizeof found);
}

Sampler unpack_sampler(PyObject* bytes) {
  Sampler sampler;
  require(PyBytes_Check(bytes) && PyBytes_Size(bytes) == sizeof sampler, "that is no sampler");
  std::memcpy(&sampler, PyBytes_AsString(bytes), sizeof sampler);
  return sampler;
}

// A function that draws. It takes a sampler and then these fields, and the others are None.
template <Use kUse, PyObject* DrawArguments::*... kFields>
PyObject* draw(Arguments arguments) {
  require(arguments.size() == 1 + sizeof...(kFields), "wrong number of arguments");
  const Sampler sampler = unpack_sampler(arguments[0]);
  DrawArguments given;
  size_t next = 1;
  ((given.*kFields = arguments[next++]), ...);
  return DrawCall(*torch, gpus, sampler, kUse, given).perform();
}

PyObject* advance(Arguments arguments) {
  Argument state;
  int64_t positions = 0;
  require(arguments.size() == 2 && read_integer(arguments[1], positions) &&
              torch->read_new(arguments[0], set_of(DType::kInt64), state) && state.device == kCpu &&
              count_of(state.sizes) == 2 && is_contiguous(state),
          "advance takes a key on the CPU and a count");
  Key& key = *static_cast<Key*>(state.data);
  const Key taken = key;
  key.offset += (uint64_t(positions) + 7) / 8 * 8;
  return tuple_of(taken).release();
}

PyObject* split_keys(Arguments arguments) {
  require(arguments.size() == 2, "split takes keys and a number");
  return split(*torch, arguments[0], arguments[1]).release();
}

PyObject* fold_in_keys(Arguments arguments) {
  require(arguments.size() == 2, "fold_in takes keys and data");
  return fold_in(*torch, arguments[0], arguments[1]).release();
}

PyObject* fold_into_seed(Arguments arguments) {
  require(arguments.size() == 2, "fold_into_seed takes a seed and an integer");
  const uint64_t seed = PyLong_AsUnsignedLongLongMask(arguments[0]);
  const auto data = int64_t(PyLong_AsUnsignedLongLongMask(arguments[1]));
  if (PyErr_Occurred()) throw Error{};
  const int64_t size[] = {2}, stride[] = {1};
  Object key = torch->empty_on_cpu(size, stride, DType::kInt64);
  Argument halves;
  require(torch->read_new(key, set_of(DType::kInt64), halves), "torch gave no tensor");
  *static_cast<Key*>(halves.data) = child_key({seed, 0}, data);
  return key.release();
}

PyObject* update(Arguments arguments) {
  require(arguments.size() == 3 && PyList_Check(arguments[0]), "update takes two lists and a bool");
  UpdateCall call(*torch, gpus);
  for (Py_ssize_t i = 0; i < PyList_Size(arguments[0]); ++i) {
    if (!call.read(PyList_GetItem(arguments[0], i))) return PyBool_FromLong(false);
  }
  if (arguments[2] != Py_True && !call.is_safe_to_write()) return PyBool_FromLong(false);
  torch->note_changes(arguments[1]);  // here, where no signal's handler can come before the write
  call.run();
  return PyBool_FromLong(true);
}

PyObject* attend_on_cpu(Arguments arguments) {
  require(arguments.size() == 3, "attend takes 3 arguments");
  return PyBool_FromLong(attend(*torch, arguments[0], arguments[1], arguments[2]));
}

PyObject* find_invalid(Arguments arguments) {
  require(arguments.size() == 3 && PyTuple_Check(arguments[2]), "find_invalid takes 3 arguments");
  const Sampler sampler = unpack_sampler(arguments[0]);
  require(sampler.kind == Kind::kElementwise && PyTuple_Size(arguments[2]) == sampler.params,
          "wrong number of parameters");
  Request request{};
  request.out.dtype = dtype_of(arguments[1]);
  request.sampler = sampler.index_for(request.out.dtype == DType::kFloat64);
  for (int i = 0; i < sampler.params; ++i) {
    Argument param;
    require(torch->read(PyTuple_GetItem(arguments[2], i), sampler.operand_dtypes, param) &&
                param.device == kCpu,
            "a parameter is not a dense tensor on the CPU");
    request.params[i] = param;
  }
  int64_t found = 0;
  {
    const WithoutGil others_run(true);
    found = cpu::first_invalid(request);
  }
  return PyLong_FromLongLong(found);
}

PyObject* find_fault(Arguments arguments) {
  require(arguments.size() == 3 && PyTuple_Check(arguments[2]), "find_fault takes 3 arguments");
  const Sampler sampler = unpack_sampler(arguments[0]);
  const DType dtype = dtype_of(arguments[1]);
  uint64_t bits[kMaxParams] = {};
  require(sampler.kind == Kind::kElementwise && PyTuple_Size(arguments[2]) == sampler.params,
          "wrong number of parameters");
  for (int i = 0; i < sampler.params; ++i) {
    require(read_number(PyTuple_GetItem(arguments[2], i), sampler.param, bits[i]),
            "a parameter is not a number of the sampler's type");
  }
  const int index = sampler.index_for(dtype == DType::kFloat64);
  const auto fault = portable::Samplers::kTable<portable::FaultFinder>[index].find(dtype, bits);
  return fault.needs ? Py_BuildValue("is", fault.parameter, fault.needs) : none();
}

PyObject* can_read(Arguments arguments) {
  const auto is_readable = [](PyObject* object) {
    Argument tensor;
    return torch->is_plain(object) && torch->read(object, ~DTypeSet{0}, tensor) &&
           (tensor.device == kCpu || gpus.serving(tensor.device));
  };
  return PyBool_FromLong(!torch->is_watched() && std::ranges::all_of(arguments, is_readable));
}

PyObject* is_watched(Arguments) { return PyBool_FromLong(torch->is_watched()); }

PyObject* set_recording(Arguments arguments) {
  require(arguments.size() == 1, "set_recording takes a bool");
  Torch::is_recording = arguments[0] == Py_True;
  return none();
}

PyObject* set_in_region(Arguments arguments) {
  require(arguments.size() == 1, "set_in_region takes a bool");
  Torch::is_in_region = arguments[0] == Py_True;
  return none();
}

PyObject* may_be_replayed(Arguments) { return PyBool_FromLong(torch->may_be_replayed()); }

PyObject* default_cpu_key(Arguments) {
  const std::optional<Key> key = torch->default_cpu_key();
  require(key.has_value(), "torch's default generator gave no key");
  return tuple_of(*key).release();
}

PyObject* use_torch(Arguments arguments) {
  require(arguments.size() == 1, "use_torch takes a namespace");
  torch.emplace(arguments[0]);
  cpu::prepare_default_key();
  return none();
}

PyObject* use_key_kernel(Arguments arguments) {
  require(arguments.size() == 1, "use_key_kernel takes a function or None");
  torch->use_key_kernel(arguments[0]);
  return none();
}

PyObject* use_gpu(Arguments arguments) {
  require(arguments.size() == 2, "use_gpu takes an address and a function");
  gpus.use(static_cast<const Gpu*>(PyLong_AsVoidPtr(arguments[0])), arguments[1]);
  return PyErr_Occurred() ? nullptr : none();
}

PyObject* cpu_paths(Arguments) {
  std::string names;
  for (auto* target = usable_targets(); *target; ++target) names.append((*target)->name) += ' ';
  return PyUnicode_FromString(names.c_str());
}

PyObject* use_cpu_path(Arguments arguments) {
  require(arguments.size() == 1, "use_cpu_path takes a name");
  auto* target = usable_targets();
  while (*target && text_of(arguments[0]) != (*target)->name) ++target;
  require(*target, "this CPU cannot run that path");
  cpu::use_target(**target);
  return none();
}

// Turns C++ exceptions into Python's.
template <PyObject* (*Function)(Arguments)>
PyObject* guarded(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    return Function({arguments, size_t(count)});
  } catch (const Error&) {
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_RuntimeError, "torchrand: cannot allocate the working memory of a draw");
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <PyObject* (*Function)(Arguments)>
PyMethodDef method(const char* name) {
  const auto erased = reinterpret_cast<void (*)()>(guarded<Function>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

constexpr auto kTarget = &DrawArguments::out, kSize = &DrawArguments::size,
               kType = &DrawArguments::dtype, kDevice = &DrawArguments::device,
               kValues = &DrawArguments::operands, kMask = &DrawArguments::mask,
               kWindow = &DrawArguments::window, kGenerator = &DrawArguments::generator,
               kKeys = &DrawArguments::key;

// The same for a public function, whose last arguments say where the randomness comes from.
template <Use kUse, auto... kFields>
constexpr auto from_source = draw<kUse, kFields..., kWindow, kGenerator, kKeys>;

PyMethodDef methods[] = {
    method<from_source<Use::kRecord, kSize, kType, kDevice, kValues>>("draw_new"),
    method<from_source<Use::kLike, kSize, kType, kDevice, kValues>>("draw_like"),
    method<from_source<Use::kNoRecord, kTarget, kSize, kType, kDevice, kValues>>("draw_out"),
    method<from_source<Use::kFill, kTarget, kValues>>("fill"),
    method<from_source<Use::kNoRecord, kSize, kType, kDevice, kValues>>("draw_rows"),
    method<from_source<Use::kRecord, kTarget, kType, kValues, kMask>>("perturb"),
    method<from_source<Use::kSkip, kValues, kMask>>("skip"),
    method<draw<Use::kRedraw, kValues, kMask, kWindow, kKeys>>("redraw"),
    method<draw<Use::kKernel, kTarget, kValues, kMask, kWindow, kKeys>>("run_kernel"),
    method<draw<Use::kKernelApart, kTarget, kValues, kMask, kWindow, kKeys>>(
        "run_kernel_unchecked"),
    method<update>("update"),
    method<attend_on_cpu>("attend"),
    method<advance>("advance"),
    method<split_keys>("split"),
    method<fold_in_keys>("fold_in"),
    method<fold_into_seed>("fold_into_seed"),
    method<can_read>("can_read"),
    method<is_watched>("is_watched"),
    method<set_recording>("set_recording"),
    method<set_in_region>("set_in_region"),
    method<may_be_replayed>("may_be_replayed"),
    method<default_cpu_key>("default_cpu_key"),
    method<find_invalid>("find_invalid"),
    method<find_fault>("find_fault"),
    method<sampler>("sampler"),
    method<use_torch>("use_torch"),
    method<use_key_kernel>("use_key_kernel"),
    method<use_gpu>("use_gpu"),
    method<cpu_paths>("cpu_paths"),
    method<use_cpu_path>("use_cpu_path"),
    {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_entry", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace torchrand::python

PyMODINIT_FUNC PyInit__entry() { return PyModule_Create(&torchrand::python::definition); }
