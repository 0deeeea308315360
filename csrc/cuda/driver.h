// The CUDA driver's host side: chooses a kernel and its geometry. It never waits for the device.
#pragma once

#include <new>

#include "core/float_mode.h"
#include "cuda/argmax_kernel.h"
#include "cuda/filter_kernel.h"
#include "cuda/general_kernel.h"
#include "cuda/packed_kernel.h"
#include "cuda/vector_kernel.h"
#include "distributions/all.h"

namespace torchrand::TR_TARGET {

inline int64_t blocks_for(int64_t threads) { return (threads + kThreads - 1) / kThreads; }

// The first axis that the stream runs along, or else -1.
inline int stream_axis(const Work& work) {
  for (int i = 0; i < work.axes; ++i) {
    if (runs_along(work.axis[i])) return i;
  }
  return -1;
}

template <class S>
void launch_general(const Work& work, const Samplings<S>& samplings, void* stream) {
  const Groups groups = Groups::along(work, max(stream_axis(work), 0), kBlockElements<S>);
  launch(general_kernel<S>, blocks_for(groups.count), stream, work, samplings, groups);
}

// Returns whether groups of N, or longer ones, can write the output's dtype.
template <class S, Form F, int N = 4>
bool launch_form(const Work& work, int axis, const typename VectorDraw<S, N, F>::Sampling& sampling,
                 void* stream) {
  if constexpr (kStorable<S, N, F> != 0) {
    if (kStorable<S, N, F> & dtypes(work.dtype[kOut])) {
      SweepPlanner planner(work, F == Form::kAcross ? 0 : axis, N);
      const Sweep& sweep =
          F == Form::kAcross ? planner.across(axis, kBlockElements<S>) : planner.along();
      launch(vector_kernel<S, N, F>, blocks_for(sweep.threads), stream, sweep, sampling);
      return true;
    }
  }
  if constexpr (N < 16) return launch_form<S, F, 2 * N>(work, axis, sampling, stream);
  return false;
}

// Rounds the parameters that are numbers, if the kernel holds floats. Returns false for a number
// that rounding could make valid, or invalid.
template <class Param>
bool store_constants_as(Work& work) {
  if constexpr (kIsFloat<Param>) {
    const FloatMode mode;
    for (uint64_t& bits : work.constant) {
      const double x = reinterpret<double>(bits);
      if (x != 0 &&
          !(abs(x) >= double(kSmallestNormal<float>) && abs(x) <= double(kLargest<float>)))
        return false;
      bits = reinterpret<uint32_t>(float(x));
    }
  }
  return true;
}

// Returns whether the vector kernel could take the work.
template <class S>
bool launch_vector(const Work& work, const Samplings<S>& samplings, void* stream) {
  for (int k = kInput; k < kOperands; ++k) {
    const DTypes loadable = k < kParam ? kLoadable<typename S::Value> : kLoadable<VectorParam<S>>;
    if (work.data[k] && !(loadable & dtypes(work.dtype[k]))) return false;
  }
  // A group follows the output's memory if the stream lets it, and otherwise the stream.
  const Axis& first = work.axis[0];
  const int running = stream_axis(work);
  const bool is_wide = first.size >= 8;
  const int axis = repeats_along(first) && (is_wide || running < 0) ? 0 : running;
  if (axis < 0) return false;
  if (samplings.varying) {
    if constexpr (S::kInputs == 0 && S::kParams > 0 && S::kParams <= 2) {
      Work own = work;
      return store_constants_as<VectorParam<S>>(own) &&
             launch_form<S, Form::kVarying>(own, axis, samplings.format, stream);
    }
    return false;
  }
  const bool across = axis > 0 && is_wide && first.stride[kOut] == 1 && first.stride[kKey] == 0;
  return (across && launch_form<S, Form::kAcross>(work, axis, samplings.constant, stream)) ||
         launch_form<S, Form::kAlong>(work, axis, samplings.constant, stream);
}

// Returns false, having launched nothing, if constant parameters are invalid.
template <class S>
bool draw_with(const Work& work, void* stream) {
  Samplings<S> samplings{format_of(work.dtype[kOut]), false, {}};
  typename S::Param params[kMaxParams] = {};
  for (int i = 0; i != S::kParams; ++i) {
    samplings.varying |= work.data[kParam + i] != nullptr;
    params[i] = reinterpret<typename S::Param>(work.constant[i]);
  }
  if (!samplings.varying) {
    const FloatMode mode;
    if (!is_valid<S>(samplings.format, params)) return false;
    new (&samplings.constant) S(construct<S>(samplings.format, params));
  }
  if constexpr (S::kTakesArgmax) {
    const int64_t threads = Groups::along(work, 0, 1).count / work.axis[0].size * work.segments;
    launch(argmax_kernel<S>, blocks_for(threads), stream, work, samplings, threads);
  } else if constexpr (S::kFilters) {
    const int64_t rows = Groups::along(work, 0, 1).count / work.axis[0].size;
    if (work.axis[0].size <= kShortRow)
      launch(filter_kernel<S, kWarp>, blocks_for(rows * kWarp), stream, work, samplings, rows);
    else launch<kLargeTeam>(filter_kernel<S, kLargeTeam>, rows, stream, work, samplings, rows);
  } else if constexpr (S::kPacks) {
    if (samplings.varying) return false;
    SweepPlanner planner(work, 0, kPackedBits);
    const Sweep& sweep = planner.along();
    const int64_t least_slack =
        -int64_t(clamp(params[1], -0x1p50, 0x1p50)) * size_of(work.dtype[kSlack]);
    launch(packed_kernel<S>, blocks_for(sweep.threads), stream, sweep, samplings.constant,
           least_slack);
  } else if constexpr (S::kRejects || S::kWords > 2 || Column<S>::kAhead == 0) {
    launch_general(work, samplings, stream);  // memory is not what these wait for
  } else if (!launch_vector(work, samplings, stream)) {
    launch_general(work, samplings, stream);
  }
  return true;
}

// The samplers are dealt out to shards, which compile in parallel.
template <int Shard, int Shards, class... S, size_t... I>
bool draw_in_shard(const Work& work, void* stream, SamplerList<S...>, std::index_sequence<I...>) {
  bool valid = false;
  const auto offer = [&]<class One, int Index>() {
    if constexpr (Index % Shards == Shard) {
      if (work.sampler == Index) valid = draw_with<One>(work, stream);
    }
  };
  (offer.template operator()<S, I>(), ...);
  return valid;
}

}  // namespace torchrand::TR_TARGET
