// Updates of lists of tensors through the entry. All the lists are read and checked before any is
// written, so a call that is declined has changed nothing.
#pragma once

#include "ops/update_readers.h"

namespace torchrand::python {

// torchrand/_kernels/_entry.pyi describes the tuples that this reads.
class UpdateCall {
 public:
  UpdateCall(const Torch& torch, Gpus& gpus) : torch_(torch), gpus_(gpus), reaches_(torch) {}

  bool read(PyObject* call) {
    PyObject *lists, *windows, *settings;
    const char* name;
    if (!PyArg_ParseTuple(call, "sO!OO", &name, &PyTuple_Type, &lists, &windows, &settings))
      throw Error{};
    const auto reader = std::ranges::find(kUpdateReaders, name, &UpdateReader::name);
    require(reader != std::end(kUpdateReaders), "there is no such update");
    UpdateList& list = lists_.emplace_back();
    list.kind = reader->kind;
    if (!list.read(lists, reader->roles, reader->dtypes, windows, reaches_)) return false;
    if (list.device != kCpu) {
      list.stream = torch_.current_stream(list.device);
      if (!(list.gpu = gpus_.serving(list.device))) return false;
    }
    return reader->read_settings(list, {settings}, reaches_);
  }

  bool is_safe_to_write() { return reaches_.is_safe_to_write(); }

  void run() {
    for (const UpdateList& list : lists_) {
      for (const auto& [counter, count] : list.counters) {
        if (counter.dtype == DType::kFloat32) *static_cast<float*>(counter.data) = float(count);
        else *static_cast<double*>(counter.data) = count;
      }
    }
    const WithoutGil others_run(true);
    for (UpdateList& list : lists_) {
      std::erase_if(list.tensors, [](const TensorUpdate& each) { return each.size == 0; });
      if (list.tensors.empty()) continue;
      const ListUpdate update{list.kind, list.shared, list.tensors.data(),
                              int64_t(list.tensors.size())};
      if (list.device == kCpu) cpu::update(update);
      else list.gpu->update(update, list.stream);
    }
  }

 private:
  const Torch& torch_;
  Gpus& gpus_;
  Reaches reaches_;
  std::vector<UpdateList> lists_;
};

}  // namespace torchrand::python
