// A speculative pass over a tile, which assumes that no element meets a rare case such as a tail.
// With no branch for those it calls nothing, and so keeps the sampler in registers. The careful
// pass then draws again the few packs of lanes that did meet one.
#pragma once

#include "core/sampler.h"
#include "cpu/planes.h"

namespace torchrand::TR_TARGET {

// Whether this target speculates for S. It does so only where no parameter is a tensor.
template <class S>
constexpr bool kSpeculates = S::kSpeculative && kLanes > 1;

inline bool has_tensor_params(const Work& work) {
  for (int i = kParam; i < kOperands; ++i) {
    if (work.data[i]) return true;
  }
  return false;
}

template <class S>
using FirstWord = std::conditional_t<S::kFlips, uint16_t, uint32_t>;

template <class S>
struct SpeculativeColumn {
  const FirstWord<S>* first;
  const uint32_t* second;
  bool is_spoilt = false;
  static_assert(S::kWords <= (S::kFlips ? 0 : 2));

  // Only the branches that are not taken ask for what is not here.
  TR_INLINE Words word(int j) {
    return load(j ? second : reinterpret_cast<const uint32_t*>(first));
  }
  TR_INLINE Words halfword() { return load_halfwords(first); }
  TR_INLINE Words rare(int) { return 0; }
};

// Returns how many packs it listed in `spoilt`. Their inputs, which may be the output, are intact.
template <class S, class T = typename S::Value>
TR_OUTLINE int draw_speculatively(const S& prepared, Planes& planes, const void* const* inputs,
                                  T* out, uint16_t* spoilt) {
  const uint32_t* const second = S::kWords == 2 ? planes.words(1) : nullptr;
  const S sampler = with_one_register_each(prepared);
  const void* const from[kMaxInputs] = {inputs[0], inputs[1]};
  int count = 0;
  planes.in_step<FirstWord<S>, (S::kInputs > 0)>([&] TR_LAMBDA(int at, const FirstWord<S>* first) {
    SpeculativeColumn<S> column{first + at, S::kWords == 2 ? second + at : nullptr};
    const auto value = unfinished(sampler, column, Loaded<T, S::kInputs>(from, at).lanes);
    if constexpr (S::kInputs == 0) {
      store(out + at, value);
      spoilt[count] = uint16_t(at), count += column.is_spoilt;
    } else if (TR_RARELY(column.is_spoilt)) {
      spoilt[count++] = uint16_t(at);
    } else {
      store(out + at, value);
    }
  });
  return count;
}

}  // namespace torchrand::TR_TARGET
