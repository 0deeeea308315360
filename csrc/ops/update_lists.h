// Reads the lists of an update's call. An update describes its own lists, and reads its settings.
#pragma once

#include "ops/torch.h"
// Python's header comes first.
#include "ops/children.h"
#include "ops/gpus.h"

namespace torchrand::python {

constexpr DTypeSet kWide = set_of(DType::kFloat32) | set_of(DType::kFloat64);

// What an update does with one of its lists. The first list is where value 0 is written, and unless
// another list has that value, where it is read too.
struct ListRole {
  int value;  // as in core/update.h
  bool is_written = false;
  bool may_be_first = false;  // whether a tensor may be the very one that the first list has
  bool has_any_narrow_dtype = false;  // where the first list's is not float64; or else it has that
};

inline PyObject* item(PyObject* list, size_t i) {
  PyObject* const found = PyList_GetItem(list, Py_ssize_t(i));
  if (!found) throw Error{};
  return found;
}

// An object whose attributes are an update's settings.
struct Settings {
  PyObject* object;

  Object operator[](const char* name) const { return Object(PyObject_GetAttrString(object, name)); }
  double number(const char* name) const { return checked(PyFloat_AsDouble((*this)[name])); }
  bool flag(const char* name) const { return checked(PyObject_IsTrue((*this)[name])); }
  Key key() const { return {checked(PyLong_AsUnsignedLongLongMask((*this)["seed"])), 0}; }

 private:
  template <class T>
  static T checked(T value) {
    if (PyErr_Occurred()) throw Error{};
    return value;
  }
};

// The memory that all the lists of one call read and write.
class Reaches {
 public:
  explicit Reaches(const Torch& torch) : torch_(torch) {}

  bool read(PyObject* object, DTypeSet dtypes, bool is_written, Argument& tensor) {
    if (!torch_.read(object, dtypes, tensor)) return false;
    if (count_of(tensor.sizes) == 0) return true;
    const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
    reaches_.push_back(
        {begin, begin + span_of(tensor) * portable::size_of(tensor.dtype), is_written});
    are_plain_ &= !is_written || (has_nested_strides(tensor) && torch_.may_change(object));
    return true;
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

 private:
  struct Reach {
    uintptr_t begin, end;
    bool is_written;
  };

  const Torch& torch_;
  std::vector<Reach> reaches_;
  bool are_plain_ = true;  // whether each written tensor may change, and overlaps not itself
};

// One update's tensors on one device.
struct UpdateList {
  UpdateKind kind;
  ListNumbers shared{};
  std::vector<TensorUpdate> tensors;
  std::vector<std::pair<Argument, double>> counters;  // each, and what it becomes with the write
  int device = kCpu;
  const Gpu* gpu = nullptr;
  Stream stream{};

  bool is_captured() const { return stream.handle && gpu->is_capturing(stream); }

  // `dtypes` are those that the first list may have.
  bool read(PyObject* lists, std::span<const ListRole> roles, DTypeSet dtypes, PyObject* windows,
            Reaches& reaches) {
    require(PyTuple_Size(lists) == Py_ssize_t(roles.size()), "wrong number of lists");
    const Py_ssize_t count = PyList_Size(PyTuple_GetItem(lists, 0));
    if (count < 0) throw Error{};
    tensors.reserve(count);
    for (Py_ssize_t i = 0; i < count; ++i) {
      const auto object = [&](size_t k) { return item(PyTuple_GetItem(lists, k), i); };
      Argument first;
      if (!reaches.read(object(0), dtypes, true, first) || (i && first.device != device))
        return false;
      device = first.device;
      Request request{};
      request.out = request.inputs[0] = first;
      for (size_t k = 1; k < roles.size(); ++k) {
        const ListRole& role = roles[k];
        const DTypeSet own = role.has_any_narrow_dtype && first.dtype != DType::kFloat64
                                 ? portable::kFloating & ~set_of(DType::kFloat64)
                                 : set_of(first.dtype);
        Argument other = first;
        const bool is_first = role.may_be_first && object(k) == object(0);
        if (!is_first && !reaches.read(object(k), own, role.is_written, other)) return false;
        if (other.device != device || !std::ranges::equal(other.sizes, first.sizes)) return false;
        const int value = role.value;
        (value < kMaxInputs ? request.inputs[value] : request.params[value - kMaxInputs]) = other;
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
      const int64_t size = count_of(first.sizes);
      tensors.push_back({size ? describe(request) : Work{}, size, {}});
    }
    return true;
  }
};

}  // namespace torchrand::python
