// One draw through the entry: reading its arguments, allocating, checking, taking the key and
// launching, in that order. A call that is declined has therefore written and moved nothing.
#pragma once

#include "ops/torch.h"
// Python's header comes first.
#include "ops/crop.h"
#include "ops/elementwise.h"
#include "ops/gpus.h"
#include "ops/pick.h"
#include "ops/samplers.h"
#include "ops/softmax.h"

namespace torchrand::python {

// Who is calling, and for what. All but the last two skip torch's dispatcher.
enum class Use {
  kRecord,       // a function whose caller has autograd record the draw, if that is needed
  kNoRecord,     // a function that is declined if an operand needs a gradient
  kFill,         // as kNoRecord, into a tensor of any size
  kLike,         // as kNoRecord, where `size` is a tensor whose shape and layout the result takes
  kSkip,         // the key is taken, but the result is the first input, untouched
  kRedraw,       // as kNoRecord, in backward: the key may be two integers, and the window any tuple
  kKernel,       // an operator's kernel, with a key and window as for kRedraw
  kKernelApart,  // as kKernel, where `out` is known to overlap nothing
};

struct DrawArguments {
  PyObject *out = Py_None, *size = Py_None, *dtype = Py_None, *device = Py_None;
  PyObject *operands = Py_None, *mask = Py_None, *window = Py_None;
  PyObject *generator = Py_None, *key = Py_None;
};

class DrawCall {
 public:
  DrawCall(const Torch& torch, Gpus& gpus, const Sampler& sampler, Use use,
           const DrawArguments& arguments)
      : torch_(torch), gpus_(gpus), sampler_(sampler), use_(use), given_(arguments) {}

  // Returns the result, with its key if autograd must record it, or else None.
  PyObject* perform() {
    if ((!is_kernel() && torch_.is_watched()) || !read_operands() || !read_geometry() ||
        !read_source() || !find_result() || !draw()) {
      return none();
    }
    if (!is_recorded_) {
      if (given_.out != Py_None && !is_kernel()) torch_.note_change(result_);
      return Py_NewRef(result_);
    }
    // A single key in the CPU's memory is given by value, so that no later write can reach it.
    const bool by_value = !call_.keys.view.data && call_.keys.batch().empty();
    const Object key = by_value ? tuple_of(call_.keys.single) : Object(Py_NewRef(key_));
    return PyTuple_Pack(2, result_, static_cast<PyObject*>(key));
  }

 private:
  // An operator's kernel runs below the dispatcher, which has dealt with subclasses and autograd.
  bool is_kernel() const { return use_ >= Use::kKernel; }

  bool read_tensor(PyObject* object, DTypeSet dtypes, Argument& tensor) const {
    return (is_kernel() || torch_.is_plain(object)) && torch_.read(object, dtypes, tensor);
  }

  // Reads the sampler's inputs, and then its parameters.
  bool read_operands() {
    const int count = sampler_.inputs + sampler_.params;
    if (!PyTuple_Check(given_.operands) || PyTuple_Size(given_.operands) != count) return false;
    for (int i = 0; i < count; ++i) {
      PyObject* object = PyTuple_GetItem(given_.operands, i);
      Argument& operand = i < sampler_.inputs ? call_.inputs[i] : call_.params[i - sampler_.inputs];
      if (i >= sampler_.inputs && read_number(object, sampler_.param, operand.bits)) continue;
      if (!read_tensor(object, sampler_.operand_dtypes, operand)) return false;
      operand.is_tensor = true;
      // Chosen classes have no gradient, and a skipped draw has no result of its own.
      if (is_kernel() || use_ == Use::kSkip || sampler_.kind == Kind::kChoice) continue;
      is_recorded_ = is_recorded_ || torch_.needs_gradient(object);
    }
    return !is_recorded_ || use_ == Use::kRecord;
  }

  bool read_geometry() {
    PyObject* const window = given_.window;
    if (given_.mask != Py_None && !read_extents(given_.mask, call_.mask)) return false;
    if (window == Py_None) return true;
    // A user's window is a Window, and never a plain tuple.
    return PyTuple_Check(window) && (use_ >= Use::kRedraw || !PyTuple_CheckExact(window)) &&
           PyTuple_Size(window) == 2 && read_extents(PyTuple_GetItem(window, 0), call_.whole) &&
           read_extents(PyTuple_GetItem(window, 1), call_.start);
  }

  bool read_source() {
    if (given_.key == Py_None) return (key_taker_ = torch_.key_taker(given_.generator));
    if (!read_keys(given_.key, use_ >= Use::kRedraw)) return false;
    // Beside a source of batched keys, `key` only has the shape of those that it will give.
    return given_.generator == Py_None ||
           ((key_taker_ = torch_.batch_taker(given_.generator)) && is_contiguous(call_.keys.view));
  }

  bool read_keys(PyObject* object, bool may_be_integers) {
    Keys& keys = call_.keys;
    key_ = object;
    if (may_be_integers && PyTuple_CheckExact(object)) return read_key(object, keys.single);
    return read_tensor(object, set_of(DType::kInt64) | set_of(DType::kUInt64), keys.view) &&
           !keys.view.sizes.empty() && keys.view.sizes.back() == 2;
  }

  // Reads the tensor that is to be written, or allocates it.
  bool find_result() {
    if (use_ == Use::kSkip) {
      if (sampler_.kind != Kind::kElementwise || sampler_.inputs == 0) return false;
      return result_ = PyTuple_GetItem(given_.operands, 0), call_.out = call_.inputs[0], true;
    }
    call_.launches = true;
    if (given_.out == Py_None) {
      return allocate() && torch_.read_new(result_, sampler_.result_dtypes, call_.out);
    }
    result_ = given_.out;
    if (use_ == Use::kKernelApart)
      return torch_.read_new(result_, sampler_.result_dtypes, call_.out);
    return read_tensor(result_, sampler_.result_dtypes, call_.out) && is_safe_to_write(call_) &&
           (is_kernel() || (is_as_asked() && torch_.may_change(result_)));
  }

  // Whether the given tensor has the size and dtype of the result.
  bool is_as_asked() {
    if (given_.device != Py_None) return false;
    const bool is_any_size =
        use_ == Use::kFill ||
        (given_.size == Py_None && std::ranges::none_of(call_.params, &Argument::is_tensor));
    if (!is_any_size && !(read_size() && std::ranges::equal(*size_, call_.out.sizes))) return false;
    DType dtype = sampler_.inputs ? call_.inputs[0].dtype : call_.out.dtype;
    return (given_.dtype == Py_None || torch_.read_dtype(given_.dtype, dtype)) &&
           dtype == call_.out.dtype;
  }

  bool read_size() {
    if (int64_t size = 0; read_integer(given_.size, size)) return size_.emplace(1, size), size >= 0;
    if (given_.size == Py_None) return size_ = broadcast_shape(call_.params), true;
    return read_extents(given_.size, size_);
  }

  bool allocate() {
    // The tensor whose layout the result takes, if any.
    PyObject* like = nullptr;
    Argument model = call_.inputs[0];
    if (use_ == Use::kLike) {
      if (!read_tensor(like = given_.size, ~DTypeSet{0}, model)) return false;
    } else if (sampler_.kind == Kind::kElementwise && sampler_.inputs) {
      like = PyTuple_GetItem(given_.operands, 0);
    } else if (!read_size() || !add_other_dimensions()) {
      return false;
    }

    DType dtype = model.dtype;
    if (given_.dtype != Py_None) {
      if (!torch_.read_dtype(given_.dtype, dtype)) return false;
    } else if (!like && !sampler_.inputs && !infer_dtype(dtype)) {
      return false;
    }
    if (!(sampler_.result_dtypes & set_of(dtype))) return false;

    // Without a device, the result goes beside its tensors. As in torch, a CPU tensor gives way.
    bool has_tensors = like || sampler_.inputs;
    int beside = model.device;
    for (const Argument& param : call_.params) {
      has_tensors |= param.is_tensor;
      if (!like && beside == kCpu) beside = param.device;
    }
    const bool follows = has_tensors && given_.device == Py_None;
    const bool on_cpu = follows ? beside == kCpu : torch_.is_cpu(given_.device);
    if (!on_cpu && sampler_.kind != Kind::kElementwise) return false;

    const Extents sizes = like ? model.sizes : Extents(*size_);
    const bool knows_strides = like ? is_dense(model) : count_of(sizes) > 0;
    if (knows_strides && (on_cpu || (follows ? torch_.is_current_gpu(beside)
                                             : torch_.names_current_gpu(given_.device)))) {
      const auto empty = on_cpu ? &Torch::empty_on_cpu : &Torch::empty_on_current_gpu;
      made_.emplace(like ? (torch_.*empty)(sizes, model.strides, dtype)
                         : (torch_.*empty)(sizes, contiguous_strides(sizes), dtype));
    } else {
      const Object device = on_cpu             ? Object(PyUnicode_FromString("cpu"))
                            : follows && !like ? integer(beside)
                                               : Object(Py_NewRef(given_.device));
      made_.emplace(torch_.empty(sizes, dtype, device, like));
      if (*made_ != Py_None && !torch_.is_on_cpu_or_gpu(*made_)) return false;
    }
    return (result_ = *made_) != Py_None;
  }

  // For a draw on rows, `size` gives only the dimensions that the draw decides.
  bool add_other_dimensions() {
    const Extents input = call_.inputs[0].sizes;
    const auto insert = [&](Extents leading) {
      return size_->insert(size_->begin(), leading.begin(), leading.end()), true;
    };
    switch (sampler_.kind) {
      case Kind::kElementwise: return true;
      case Kind::kPermutation: return insert(call_.keys.batch());
      case Kind::kChoice: return !input.empty() && insert(rows_of(call_.inputs[0]));
      case Kind::kPick: {
        const int dim = PickDraw::dim_of(call_);
        if (dim < 0 || size_->size() > 1) return false;
        size_->insert(size_->end(), input.begin() + dim + size_->size(), input.end());
        return insert(input.first(dim));
      }
      default:
        return input.size() >= size_->size() && insert(input.first(input.size() - size_->size()));
    }
  }

  // torch's promotion of the floating tensor parameters, where those of no dimensions give way.
  bool infer_dtype(DType& dtype) const {
    if (sampler_.default_dtype) return dtype = *sampler_.default_dtype, true;
    int priority = 0;
    for (const Argument& param : call_.params) {
      const int own =
          !param.is_tensor || param.dtype < DType::kFloat16 ? 0 : 2 - param.sizes.empty();
      if (own > priority) priority = own, dtype = param.dtype;
      else if (own && own == priority && param.dtype != dtype) {
        dtype = std::max({dtype, param.dtype, DType::kFloat32});
      }
    }
    return priority || torch_.read_default_dtype(dtype);
  }

  bool draw() {
    if (call_.out.device != kCpu) {
      if (!(gpu_ = gpus_.serving(call_.out.device))) return false;
      stream_ = torch_.current_stream(call_.out.device);
    }
    for (int i = 0; i < sampler_.params; ++i) hold_single_value(call_.params[i], sampler_.param);
    hold_single_key(call_.keys);
    call_.checks_each_number = !is_kernel();
    if (sampler_.kind == Kind::kElementwise) {
      bool wide = call_.out.dtype == DType::kFloat64;
      for (int i = 0; i < sampler_.inputs; ++i) wide |= call_.inputs[i].dtype == DType::kFloat64;
      return draw(Elementwise(call_, sampler_.index_for(wide), gpu_, stream_));
    }
    if (call_.out.device != kCpu || call_.inputs[0].device != kCpu || !is_contiguous(call_.out) ||
        call_.mask || call_.whole) {
      return false;
    }
    if (sampler_.kind == Kind::kChoice) {
      return draw(ChoiceDraw(call_, ChoiceDraw::Mode(sampler_.index)));
    }
    if (std::ranges::any_of(call_.params, &Argument::is_tensor)) return false;
    if (sampler_.kind == Kind::kPick) return draw(PickDraw(call_));
    if (sampler_.kind == Kind::kSoftmax) return draw(Softmax(call_));
    return sampler_.kind == Kind::kCrop ? draw(CropDraw(call_)) : draw(PermutationDraw(call_));
  }

  template <class Draw>
  bool draw(Draw&& draw) {
    const int device = call_.out.device;
    // CUDA cannot capture the default stream, so most calls need not ask.
    capturing_ = stream_.handle && gpu_->is_capturing(stream_);
    if (!key_taker_ && !are_keys_usable()) return false;
    if (const WithoutGil others_run(device == kCpu && draw.cost() > 32768); !draw.check()) {
      return false;
    }
    if (key_taker_ && !take_key(draw.positions())) return false;
    const WithoutGil others_run(device != kCpu || draw.cost() > 2048);
    draw.run(call_.keys);
    return true;
  }

  // A captured graph would repeat a key that was passed by value.
  bool are_keys_usable() const {
    const Keys& keys = call_.keys;
    const bool by_value = !keys.view.data && count_of(keys.batch()) != 0;
    return by_value ? !capturing_ : keys.view.device == call_.out.device;
  }

  bool take_key(int64_t positions) {
    if (given_.generator == Py_None && call_.out.device == kCpu && !torch_.may_be_replayed()) {
      const std::optional<Key> key = torch_.default_cpu_key();
      if (key) call_.keys.single = *key;
      return key.has_value();
    }
    taken_.emplace(call(key_taker_, given_.generator, integer(positions), integer(call_.out.device),
                        capturing_ ? Py_True : Py_False));
    if (*taken_ == Py_None) return false;
    const Extents batch = call_.keys.batch();
    require(read_keys(*taken_, true) && std::ranges::equal(call_.keys.batch(), batch) &&
                (batch.empty() || is_contiguous(call_.keys.view)),
            "a generator gave no key");
    hold_single_key(call_.keys);
    require(are_keys_usable(), "a generator gave a key on another device");
    return true;
  }

  const Torch& torch_;
  Gpus& gpus_;
  const Sampler& sampler_;
  const Use use_;
  const DrawArguments& given_;

  Call call_{};
  const Gpu* gpu_ = nullptr;  // null for a draw on the CPU
  Stream stream_{};
  std::optional<std::vector<int64_t>> size_;
  std::optional<Object> made_, taken_;  // a new result, and a generator's key
  PyObject *result_ = nullptr, *key_ = nullptr, *key_taker_ = nullptr;
  bool is_recorded_ = false, capturing_ = false;
};

}  // namespace torchrand::python
