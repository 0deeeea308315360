// The only CPU code that is compiled once for each sampler: loops over dense buffers.
#pragma once

#include <new>

#include "core/argmax.h"
#include "core/sampler.h"
#include "cpu/direct_dropout.h"
#include "cpu/filter_rows.h"
#include "cpu/speculative.h"

namespace torchrand::TR_TARGET {

// Every buffer is padded to whole lanes.
struct Buffers {
  Format format;
  bool varying;                  // else the sampler is already prepared, and `params` is not read
  bool speculation_pays = true;  // until a tile's rare cases turn out to be common
  const void* params[kMaxParams];
  bool is_narrow[kMaxParams] = {};  // whether one holds floats in place of doubles
  const void* inputs[kMaxInputs] = {};
  void* out;
  uint16_t rejected[kTile];
  alignas(64) char sampler[32 * sizeof(Doubles)];
};

struct Kernel {
  // A bit for each lane that has an invalid parameter, in any of the packs in this range.
  uint64_t (*invalid)(const Buffers&, int begin, int end);
  void (*prepare)(Buffers&, int at);
  // Returns how many elements it listed in `rejected`.
  int (*run)(Buffers&, Planes&, int count);
  // The argmax of a piece of one row, whose inputs are floats. It may miss a score below `lead`.
  Argmax (*sift)(Buffers&, Planes&, int count, double lead);
  // Rows `begin` to `end`, for a sampler that filters.
  void (*filter)(const Work&, int64_t begin, int64_t end);
  // For a dropout: see cpu/direct_dropout.h.
  void (*rows)(Buffers&, Planes&, const Work&, const Tile&, Repeats);
  void (*lines)(Buffers&, Planes&, const Work&, const Tile&, int64_t length);
  bool takes_narrow_params;

  template <class S>
  static constexpr Kernel of() {
    static_assert(sizeof(S) <= sizeof(Buffers::sampler));
    Kernel kernel{invalid_lanes<S>, prepare_lanes<S>,
                  nullptr,          nullptr,
                  nullptr,          nullptr,
                  nullptr,          !S::kRejects && std::is_same_v<typename S::Param, double>};
    if constexpr (S::kFilters) kernel.filter = filter_rows<S>;
    else kernel.run = run_lanes<S>;
    if constexpr (S::kTakesArgmax) kernel.sift = sift_lanes<S>;
    if constexpr (kIsDropout<S>) {
      kernel.rows = [](Buffers& buffers, Planes& planes, const Work& work, const Tile& tile,
                       Repeats repeats) {
        draw_rows(prepared<S>(buffers), planes, work, tile, repeats);
      };
      kernel.lines = [](Buffers& buffers, Planes& planes, const Work& work, const Tile& tile,
                        int64_t length) {
        draw_lines(prepared<S>(buffers), planes, work, tile, length);
      };
    }
    return kernel;
  }

 private:
  template <class S>
  TR_INLINE static const S& prepared(const Buffers& buffers) {
    return *std::launder(reinterpret_cast<const S*>(buffers.sampler));
  }

  // A pack of each parameter, as lanes of Param.
  template <class S, class Param = typename S::Param>
  struct Params {
    Lanes<Param> lanes[S::kParams + 1];

    TR_INLINE Params(const Buffers& buffers, int at) {
      TR_UNROLL
      for (int i = 0; i < S::kParams; ++i) {
        if constexpr (std::is_floating_point_v<Param>) {
          if (buffers.is_narrow[i]) {
            const float* const own = static_cast<const float*>(buffers.params[i]) + at;
            prefetch_pack(own);
            lanes[i] = convert<Param>(load(own));
            continue;
          }
        }
        lanes[i] =
            convert<Param>(load(static_cast<const typename S::Param*>(buffers.params[i]) + at));
      }
    }
  };

  template <class S>
  static uint64_t invalid_lanes(const Buffers& buffers, int begin, int end) {
    Mask<double> valid(true);
    for (int at = begin; at < end; at += kLanes) {
      const Params<S> params(buffers, at);
      valid = valid && is_valid<S>(buffers.format, params.lanes);
    }
    return lane_bits(!valid);
  }

  template <class S>
  __attribute__((noinline)) static void prepare_lanes(Buffers& buffers, int at) {
    const Params<S> params(buffers, at);
    new (buffers.sampler) S(construct<S>(buffers.format, params.lanes));
  }

  template <class S>
  static Argmax sift_lanes(Buffers& buffers, Planes& planes, int count, double lead) {
    const S& sampler = prepared<S>(buffers);
    const auto* const inputs = static_cast<const float*>(buffers.inputs[0]);
    auto sieve = sampler.sieve();
    sieve.raise(lead);
    Argmax best = empty_argmax();
    for (int at = 0; at < count; at += kLanes) {
      const auto input = load(inputs + at);
      Column column{planes, at};
      if (!any(!sieve.rules_out(input)) || !any(!sieve.rules_out(input, column.word(0)))) continue;
      double scores[kLanes];
      store(scores, sampler.sample(column, convert<double>(input)));
      for (int i = 0; i < min(count - at, kLanes); ++i) update_argmax(best, scores[i], at + i);
      sieve.raise(max(best.score, lead));
    }
    return best;
  }

  template <class S>
  static int run_lanes(Buffers& buffers, Planes& planes, int count) {
    using T = typename S::Value;
    T* const out = static_cast<T*>(buffers.out);
    const bool varying = buffers.varying;
    int rejected = 0, packs = (count + kLanes - 1) / kLanes;
    uint16_t spoilt[kTile / kLanes];
    bool speculated = false;
    static_assert(!S::kSpeculative || !(S::kRejects || Finishing<S>));
    if constexpr (kSpeculates<S>) {
      if ((speculated = !varying && buffers.speculation_pays)) {
        packs = draw_speculatively(prepared<S>(buffers), planes, buffers.inputs, out, spoilt);
        buffers.speculation_pays = packs <= kTile / kLanes / 2;
      }
    }
    for (int pack = 0; pack < packs; ++pack) {
      const int at = speculated ? spoilt[pack] : pack * kLanes;
      const Loaded<T, S::kInputs> inputs(buffers.inputs, at);
      Column column{planes, at};
      if constexpr (S::kRoundsParams && kIsFloat<T>) {  // which is quick to construct, from floats
        if (varying) {
          const S sampler = construct<S>(buffers.format, Params<S, float>(buffers, at).lanes);
          store(out + at, unfinished(sampler, column, inputs.lanes));
          continue;
        }
      }
      if (varying) prepare_lanes<S>(buffers, at);
      const auto result = unfinished(prepared<S>(buffers), column, inputs.lanes);
      if constexpr (S::kRejects) {
        store(out + at, result.value);
        for (uint64_t lanes = lane_bits(!result.accepted); lanes; lanes &= lanes - 1) {
          buffers.rejected[rejected++] = uint16_t(at + __builtin_ctzll(lanes));
        }
      } else {
        store(out + at, result);
      }
    }
    if constexpr (Finishing<S>) {
      if (varying) prepare_lanes<S>(buffers, 0);  // any element's sampler can finish them all
      for (int at = 0; at < count; at += kLanes)
        store(out + at, prepared<S>(buffers).finish(load(out + at)));
    }
    while (rejected && buffers.rejected[rejected - 1] >= count) --rejected;
    return rejected;
  }
};

}  // namespace torchrand::TR_TARGET
