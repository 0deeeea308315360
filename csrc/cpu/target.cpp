// The CPU driver. It is compiled once for each instruction set, with that set's flags and with
// its lanes, such as cpu/avx2.h, included first.
#include "cpu/target.h"

#include "cpu/attention.h"
#include "cpu/updater.h"
#include "cpu/worker.h"
#include "distributions/all.h"
#include "updates/all.h"

#define TR_QUOTE(name) TR_QUOTE_TOKEN(name)
#define TR_QUOTE_TOKEN(name) #name

namespace torchrand::TR_TARGET {
namespace {

constexpr int64_t kGrain = 16384;  // elements that are worth waking a thread for

Worker worker_for(const Work& work) {
  return {work, Samplers::kSignatures[work.sampler], Samplers::kTable<Kernel>[work.sampler]};
}

// Calls visit(worker, tile) for every tile, on the pool's threads. An element costs `weight`.
template <class Visit>
void for_each_tile(const Work& work, ParallelFor parallel_for, Visit visit, int64_t weight = 1) {
  const int64_t grain = max(kGrain / weight, 1);
  const Tiling tiling(work, min(grain, kTile));
  in_pieces(parallel_for, tiling.count(), tiling.tiles_of(grain), [&](int64_t begin, int64_t end) {
    Worker worker = worker_for(work);
    tiling.for_each(begin, end, [&](const Tile& tile) { visit(worker, tile); });
  });
}

int64_t find_invalid(const Work& work, ParallelFor parallel_for) {
  if (const Worker worker = worker_for(work); !worker.varying()) {
    return worker.constants_valid() ? -1 : 0;
  }
  int64_t least = INT64_MAX;
  for_each_tile(work, parallel_for, [&](Worker& worker, const Tile& tile) {
    const int64_t found = worker.find_invalid(tile);
    int64_t seen = __atomic_load_n(&least, __ATOMIC_RELAXED);
    while (found < seen && !__atomic_compare_exchange_n(&least, &seen, found, true,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  });
  return least == INT64_MAX ? -1 : least;
}

void filter(const Work& work, ParallelFor parallel_for) {
  int64_t rows = 1;
  for (int i = 1; i < work.axes; ++i) rows *= work.axis[i].size;
  in_pieces(parallel_for, rows, max(kGrain / work.axis[0].size, 1),
            [&](int64_t begin, int64_t end) {
              Samplers::kTable<Kernel>[work.sampler].filter(work, begin, end);
            });
}

void draw(const Work& work, ParallelFor parallel_for) {
  const Signature& signature = Samplers::kSignatures[work.sampler];
  if (signature.filters) return filter(work, parallel_for);
  if (Samplers::kTable<Kernel>[work.sampler].lines && is_direct(work, signature)) {
    Work joined = work;
    if (has_shared_coins(work)) {
      const int64_t length = make_lines(joined, 4 * kGrain);
      const auto visit = [&](Worker& worker, const Tile& tile) { worker.draw_lines(tile, length); };
      return for_each_tile(joined, parallel_for, visit, length / 4);
    }
    if (const Repeats repeats = join_shared_rows(joined, kGrain); repeats.count > 1) {
      const auto visit = [&](Worker& worker, const Tile& tile) {
        worker.draw_repeated(tile, repeats);
      };
      return for_each_tile(joined, parallel_for, visit, repeats.count);
    }
  }
  for_each_tile(work, parallel_for, [](Worker& worker, const Tile& tile) { worker.draw(tile); });
}

void update(const ListUpdate& list, const TensorUpdate& tensor, int64_t begin, int64_t end) {
  const Tiling tiling(tensor.work, kTile);
  const auto tile_at = [&](int64_t element) {
    return min(element / (tensor.size / tiling.count()), tiling.count());
  };
  const auto run = [&]<class U>() {
    Updater<U> updater(list.shared, tensor);
    tiling.for_each(tile_at(begin), tile_at(end), [&](const Tile& tile) { updater.run(tile); });
  };
  if (tile_at(begin) == tile_at(end)) return;
  if (tensor.work.dtype[kOut] == DType::kFloat64) with_update<double>(list.kind, run);
  else with_update<float>(list.kind, run);
}

bool attend(const AttentionWork& work, const AttentionHost& host) {
  if (work.part[AttentionWork::kQ].dtype == DType::kFloat64)
    return Attention<double>(work, host).run();
  return Attention<float>(work, host).run();
}

}  // namespace

extern const Target kTarget;
const Target kTarget{TR_QUOTE(TR_TARGET),
                     Samplers::kSignatures,
                     Samplers::kCount,
                     size_of,
                     find_invalid,
                     draw,
                     update,
                     attend};

}  // namespace torchrand::TR_TARGET
