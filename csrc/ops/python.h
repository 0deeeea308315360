// Python's own objects, through its limited API. Each reader gives false, with no Python error set,
// for an object that it does not take.
#pragma once

#include <Python.h>
// Python's header comes first.
#include <utility>

#include "ops/call.h"

namespace torchrand::python {

// From Python 3.12 on, these macros add no reference, even for an older version's limited API. A
// wheel that used one would abort on Python 3.10 and 3.11 (CPython's gh-134989).
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
inline PyObject* none() { return Py_NewRef(Py_None); }

// Thrown when a Python error has been set.
struct Error {};

// Owns one reference.
class Object {
 public:
  explicit Object(PyObject* owned) : object_(owned) {
    if (!owned) throw Error{};
  }
  Object(Object&& other) : object_(std::exchange(other.object_, nullptr)) {}
  ~Object() { Py_XDECREF(object_); }

  operator PyObject*() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_;
};

// Lets other Python threads run for its lifetime, if that is long enough to be worth it.
class WithoutGil {
 public:
  explicit WithoutGil(bool worthwhile) : state_(worthwhile ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (state_) PyEval_RestoreThread(state_);
  }

 private:
  PyThreadState* state_;
};

inline bool read_integer(PyObject* object, int64_t& value) {
  int overflow = 0;
  if (!PyLong_CheckExact(object)) return false;
  value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return !overflow;
}

// A tuple or list of integers that are not negative.
inline bool read_extents(PyObject* object, std::optional<std::vector<int64_t>>& extents) {
  const bool is_tuple = PyTuple_Check(object);
  if (!is_tuple && !PyList_Check(object)) return false;
  extents.emplace(is_tuple ? PyTuple_Size(object) : PyList_Size(object));
  for (size_t i = 0; i < extents->size(); ++i) {
    PyObject* item = is_tuple ? PyTuple_GetItem(object, i) : PyList_GetItem(object, i);
    if (!read_integer(item, (*extents)[i]) || (*extents)[i] < 0) return false;
  }
  return true;
}

// A number that the sampler's parameter type, int64 or float64, holds exactly.
inline bool read_number(PyObject* object, DType type, uint64_t& bits) {
  int64_t whole = 0;
  if (read_integer(object, whole)) {
    if (type == DType::kInt64) return bits = uint64_t(whole), true;
    bits = portable::reinterpret<uint64_t>(double(whole));
    return whole >= -(int64_t{1} << 53) && whole <= int64_t{1} << 53;
  }
  if (type == DType::kInt64 || !PyFloat_Check(object)) return false;
  return bits = portable::reinterpret<uint64_t>(PyFloat_AsDouble(object)), true;
}

// A key as two integers, which is how tuple_of gives it.
inline bool read_key(PyObject* object, Key& key) {
  return PyTuple_CheckExact(object) && PyTuple_Size(object) == 2 &&
         read_number(PyTuple_GetItem(object, 0), DType::kInt64, key.seed) &&
         read_number(PyTuple_GetItem(object, 1), DType::kInt64, key.offset);
}

template <class... Arguments>
Object call(PyObject* function, const Arguments&... arguments) {
  return Object(
      PyObject_CallFunctionObjArgs(function, static_cast<PyObject*>(arguments)..., nullptr));
}

inline Object integer(int64_t value) { return Object(PyLong_FromLongLong(value)); }

inline Object tuple_of(Extents values) {
  Object tuple(PyTuple_New(Py_ssize_t(values.size())));
  for (size_t i = 0; i < values.size(); ++i)
    PyTuple_SetItem(tuple, i, integer(values[i]).release());
  return tuple;
}

inline Object tuple_of(Key key) {
  const int64_t halves[] = {int64_t(key.seed), int64_t(key.offset)};
  return tuple_of(halves);
}

inline std::string_view text_of(PyObject* object) {
  const char* text = PyUnicode_AsUTF8AndSize(object, nullptr);
  if (!text) throw Error{};
  return text;
}

}  // namespace torchrand::python
