// Updates of lists of tensors through the entry. All the lists are read and checked before any is
// written, so a call that is declined has changed nothing.
#pragma once

#include "ops/torch.h"
// Python's header comes first.
#include "distributions/child_key.h"
#include "ops/gpus.h"

namespace torchrand::python {

inline Key child_key(Key parent, int64_t index) {
  const auto half = [&](int which) {
    return uint64_t(portable::ChildKey({}, int64_t(parent.seed), int64_t(parent.offset), index,
                                       2 * portable::kTagFoldIn + which)
                        .half);
  };
  return {half(0), half(1)};
}

// By squaring, since the C libraries' pow differ in their last bit.
inline double power(double base, uint64_t exponent) {
  double result = 1;
  for (; exponent; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
  return result;
}

// torchrand/_kernels/_entry.pyi describes the tuples that this reads.
class UpdateCall {
 public:
  UpdateCall(const Torch& torch, Gpus& gpus) : torch_(torch), gpus_(gpus) {}

  bool read(PyObject* call) {
    PyObject *operands, *windows, *details;
    const char* name;
    if (!PyArg_ParseTuple(call, "sO!OO!", &name, &PyTuple_Type, &operands, &windows, &PyTuple_Type,
                          &details)) {
      throw Error{};
    }
    const bool is_noise = std::string_view(name) == "add_noise";
    List& list = lists_.emplace_back();
    list.kind = is_noise ? UpdateKind::kAddNoise : UpdateKind::kAdamW;
    require(PyTuple_Size(operands) == (is_noise ? 2 : 4), "wrong number of lists");
    return read_tensors(list, operands, windows) &&
           (is_noise ? read_noise(list, details) : read_adamw(list, details));
  }

  // This is quick, and errs on the safe side. Python judges exactly what it does not pass.
  bool is_safe_to_write() {
    std::ranges::sort(reaches_, {}, &Reach::begin);
    uintptr_t end_of_any = 0, end_of_written = 0;
    for (const Reach& reach : reaches_) {
      if (reach.begin < (reach.is_written ? end_of_any : end_of_written)) return false;
      end_of_any = std::max(end_of_any, reach.end);
      if (reach.is_written) end_of_written = std::max(end_of_written, reach.end);
    }
    return are_plain_;
  }

  void run() {
    for (const auto& [counter, count] : steps_) {
      if (counter.dtype == DType::kFloat32) *static_cast<float*>(counter.data) = float(count);
      else *static_cast<double*>(counter.data) = count;
    }
    const WithoutGil others_run(true);
    for (List& list : lists_) {
      std::erase_if(list.tensors, [](const TensorUpdate& each) { return each.size == 0; });
      if (list.tensors.empty()) continue;
      const ListUpdate update{list.kind, list.shared, list.tensors.data(),
                              int64_t(list.tensors.size())};
      if (list.device == kCpu) cpu::update(update);
      else list.gpu->update(update, list.stream);
    }
  }

 private:
  struct List {
    UpdateKind kind;
    ListNumbers shared{};
    std::vector<TensorUpdate> tensors;
    int device = kCpu;
    const Gpu* gpu = nullptr;
    Stream stream{};
  };
  struct Reach {
    uintptr_t begin, end;
    bool is_written;
  };

  static constexpr DTypeSet kWide = set_of(DType::kFloat32) | set_of(DType::kFloat64);
  static constexpr DTypeSet kTrained = kWide | set_of(DType::kBFloat16);
  static constexpr DTypeSet kFloating = portable::kFloating;

  static PyObject* item(PyObject* list, size_t i) {
    PyObject* const found = PyList_GetItem(list, Py_ssize_t(i));
    if (!found) throw Error{};
    return found;
  }

  bool read_tensor(PyObject* object, DTypeSet dtypes, bool is_written, Argument& tensor) {
    if (!torch_.read(object, dtypes, tensor)) return false;
    if (count_of(tensor.sizes) == 0) return true;
    const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
    reaches_.push_back(
        {begin, begin + span_of(tensor) * portable::size_of(tensor.dtype), is_written});
    are_plain_ &= !is_written || (has_nested_strides(tensor) && torch_.may_change(object));
    return true;
  }

  // The first list is written. For noise the second is read in its place, and for AdamW it is the
  // gradients, after which come the two moments.
  bool read_tensors(List& list, PyObject* operands, PyObject* windows) {
    const bool is_noise = list.kind == UpdateKind::kAddNoise;
    const Py_ssize_t count = PyList_Size(PyTuple_GetItem(operands, 0));
    if (count < 0) throw Error{};
    list.tensors.reserve(count);
    for (Py_ssize_t i = 0; i < count; ++i) {
      const auto object = [&](int k) { return item(PyTuple_GetItem(operands, k), i); };
      Argument out, other;
      if (!read_tensor(object(0), is_noise ? kFloating : kTrained, true, out)) return false;
      if (i && out.device != list.device) return false;
      list.device = out.device;
      Request request{};
      request.out = request.inputs[0] = out;
      View* const slots[] = {nullptr, &request.inputs[!is_noise], request.params,
                             request.params + 1};
      for (int k = 1; k < PyTuple_Size(operands) && !(is_noise && object(k) == object(0)); ++k) {
        const bool is_gradient = !is_noise && k == 1 && out.dtype != DType::kFloat64;
        const DTypeSet dtypes =
            is_gradient ? kFloating & ~set_of(DType::kFloat64) : set_of(out.dtype);
        if (!read_tensor(object(k), dtypes, k > 1, other) || other.device != out.device ||
            !std::ranges::equal(other.sizes, out.sizes)) {
          return false;
        }
        *slots[k] = other;
      }
      std::optional<std::vector<int64_t>> whole, start;
      if (PyObject* window = windows == Py_None ? windows : item(windows, i); window != Py_None) {
        if (!PyTuple_Check(window) || PyTuple_Size(window) != 2 ||
            !read_extents(PyTuple_GetItem(window, 0), whole) ||
            !read_extents(PyTuple_GetItem(window, 1), start)) {
          return false;
        }
        request.whole = *whole, request.start = *start;
      }
      const int64_t size = count_of(out.sizes);
      list.tensors.push_back({size ? describe(request) : Work{}, size, {}});
    }
    if (list.device == kCpu) return true;
    list.stream = torch_.current_stream(list.device);
    return (list.gpu = gpus_.serving(list.device));
  }

  bool read_noise(List& list, PyObject* details) {
    PyObject *keys_object, *scales_object;
    int is_stochastic;
    if (!PyArg_ParseTuple(details, "OOp", &keys_object, &scales_object, &is_stochastic))
      throw Error{};
    Argument keys, scales;
    if (!read_tensor(keys_object, set_of(DType::kInt64), false, keys) ||
        !read_tensor(scales_object, set_of(DType::kFloat64), false, scales)) {
      return false;
    }
    const int64_t terms = count_of(scales.sizes), count = int64_t(list.tensors.size());
    require(is_contiguous(keys) && is_contiguous(scales) && keys.device == list.device &&
                scales.device == list.device && count_of(keys.sizes) == 2 * terms * count,
            "noise needs a key for each tensor and scale, on the tensors' device");
    list.shared.is_stochastic = is_stochastic && terms;
    list.shared.terms = terms, list.shared.scales = static_cast<const double*>(scales.data);
    for (int64_t i = 0; i < count; ++i)
      list.tensors[i].own.term_keys = static_cast<const Key*>(keys.data) + i * terms;
    return true;
  }

  bool read_adamw(List& list, PyObject* details) {
    PyObject *steps, *places;
    unsigned long long seed;
    double rate, beta1, beta2, epsilon, decay;
    int maximize;
    if (!PyArg_ParseTuple(details, "OOKdddddp", &steps, &places, &seed, &rate, &beta1, &beta2,
                          &epsilon, &decay, &maximize)) {
      throw Error{};
    }
    // A captured graph would repeat one step's numbers and coins.
    require(!(list.stream.handle && list.gpu->is_capturing(list.stream)),
            "AdamW cannot be captured in a CUDA graph");
    const portable::FloatMode mode;
    list.shared.is_stochastic = true;
    list.shared.adamw = {maximize ? -1.0 : 1.0, rate * decay, 1 - beta1, 1 - beta2, epsilon};
    for (size_t i = 0; i < list.tensors.size(); ++i) {
      Argument counter;
      int64_t place = 0;
      if (!read_tensor(item(steps, i), kWide, true, counter) || count_of(counter.sizes) != 1 ||
          counter.device != kCpu || !read_integer(item(places, i), place)) {
        return false;
      }
      const double step =
          1 + (counter.dtype == DType::kFloat32 ? double(*static_cast<const float*>(counter.data))
                                                : *static_cast<const double*>(counter.data));
      // A count that its dtype cannot hold would stand still, and so would the coins.
      const double most = counter.dtype == DType::kFloat32 ? 0x1p24 : 0x1p53 - 1;
      if (!(step >= 1 && step <= most)) return false;
      steps_.emplace_back(counter, step);
      TensorNumbers& own = list.tensors[i].own;
      own.key = child_key(child_key({seed, 0}, place), int64_t(step));
      own.step_size = rate / (1 - power(beta1, uint64_t(step)));
      own.root_correction = 1 / std::sqrt(1 - power(beta2, uint64_t(step)));
    }
    return true;
  }

  const Torch& torch_;
  Gpus& gpus_;
  std::vector<List> lists_;
  std::vector<Reach> reaches_;
  std::vector<std::pair<Argument, double>> steps_;  // each counter, and what it becomes
  bool are_plain_ =
      true;  // whether each written tensor may be changed, and has no overlap in itself
};

}  // namespace torchrand::python
