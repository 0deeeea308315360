// The host's side of each update: its name, its lists, and how its settings become numbers.
#pragma once

#include "ops/update_lists.h"

namespace torchrand::python {

struct UpdateReader {
  std::string_view name;
  UpdateKind kind;
  DTypeSet dtypes;  // of the first list
  std::span<const ListRole> roles;
  bool (*read_settings)(UpdateList&, Settings, Reaches&);
};

constexpr ListRole kNoiseLists[] = {{.value = 0, .is_written = true},
                                    {.value = 0, .may_be_first = true}};

inline bool read_noise(UpdateList& list, Settings settings, Reaches& reaches) {
  Argument keys, scales;
  if (!reaches.read(settings["keys"], set_of(DType::kInt64), false, keys) ||
      !reaches.read(settings["scales"], set_of(DType::kFloat64), false, scales)) {
    return false;
  }
  const int64_t terms = count_of(scales.sizes), count = int64_t(list.tensors.size());
  require(is_contiguous(keys) && is_contiguous(scales) && keys.device == list.device &&
              scales.device == list.device && count_of(keys.sizes) == 2 * terms * count,
          "noise needs a key for each tensor and scale, on the tensors' device");
  list.shared.is_stochastic = settings.flag("is_stochastic") && terms;
  list.shared.terms = terms, list.shared.scales = static_cast<const double*>(scales.data);
  for (int64_t i = 0; i < count; ++i)
    list.tensors[i].own.term_keys = static_cast<const Key*>(keys.data) + i * terms;
  return true;
}

constexpr ListRole kAdamWLists[] = {{.value = 0, .is_written = true},
                                    {.value = 1, .has_any_narrow_dtype = true},
                                    {.value = 2, .is_written = true},
                                    {.value = 3, .is_written = true}};

// By squaring, since the C libraries' pow differ in their last bit.
inline double power(double base, uint64_t exponent) {
  double result = 1;
  for (; exponent; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
  return result;
}

inline bool read_adamw(UpdateList& list, Settings settings, Reaches& reaches) {
  // A captured graph would repeat one step's numbers and coins.
  require(!list.is_captured(), "AdamW cannot be captured in a CUDA graph");
  const Object steps = settings["steps"], places = settings["places"];
  const double rate = settings.number("lr"), decay = settings.number("weight_decay");
  const double beta1 = settings.number("beta1"), beta2 = settings.number("beta2");
  const double sign = settings.flag("maximize") ? -1 : 1, epsilon = settings.number("eps");
  const Key key = settings.key();
  const portable::FloatMode mode;
  list.shared.is_stochastic = true;
  list.shared.adamw = {sign, rate * decay, 1 - beta1, 1 - beta2, epsilon};
  for (size_t i = 0; i < list.tensors.size(); ++i) {
    Argument counter;
    int64_t place = 0;
    if (!reaches.read(item(steps, i), kWide, true, counter) || count_of(counter.sizes) != 1 ||
        counter.device != kCpu || !read_integer(item(places, i), place)) {
      return false;
    }
    const double step =
        1 + (counter.dtype == DType::kFloat32 ? double(*static_cast<const float*>(counter.data))
                                              : *static_cast<const double*>(counter.data));
    // A count that its dtype cannot hold would stand still, and so would the coins.
    const double most = counter.dtype == DType::kFloat32 ? 0x1p24 : 0x1p53 - 1;
    if (!(step >= 1 && step <= most)) return false;
    list.counters.emplace_back(counter, step);
    TensorNumbers& own = list.tensors[i].own;
    own.key = child_key(child_key(key, place), int64_t(step));
    own.step_size = rate / (1 - power(beta1, uint64_t(step)));
    own.root_correction = 1 / std::sqrt(1 - power(beta2, uint64_t(step)));
  }
  return true;
}

constexpr ListRole kBlendLists[] = {
    {.value = 0, .is_written = true},
    {.value = 0, .may_be_first = true},
    {.value = 1, .may_be_first = true, .has_any_narrow_dtype = true}};

inline bool read_blend(UpdateList& list, Settings settings, Reaches&) {
  require(!list.is_captured(), "stochastic rounding by a seed cannot be captured in a CUDA graph");
  const Object places = settings["places"];
  const Key key = settings.key();
  list.shared.is_stochastic = true;
  list.shared.blend = {settings.number("x_weight"), settings.number("y_weight"),
                       settings.flag("is_lerp")};
  for (size_t i = 0; i < list.tensors.size(); ++i) {
    int64_t place = 0;
    if (!read_integer(item(places, i), place)) return false;
    list.tensors[i].own.key = child_key(key, place);
  }
  return true;
}

constexpr UpdateReader kUpdateReaders[] = {
    {"add_noise", UpdateKind::kAddNoise, portable::kFloating, kNoiseLists, read_noise},
    {"adamw", UpdateKind::kAdamW, kWide | set_of(DType::kBFloat16), kAdamWLists, read_adamw},
    {"blend", UpdateKind::kBlend, portable::kFloating, kBlendLists, read_blend}};

}  // namespace torchrand::python
