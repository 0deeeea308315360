// A pass of attention with dropout, and how threads share it.
//
// A group is the heads that share one head of keys, and a band is up to 48 of a head's queries. A
// group's keys are packed in blocks. Each band meets every block, so backward can find its softmax
// again with nothing from forward.
//
// Threads take short groups one each. They share the blocks of a long one, so that the memory does
// not grow with their number. The arithmetic is the same either way.
#pragma once

#include <cstdlib>

#include "cpu/attention_block.h"

namespace torchrand::TR_TARGET {

// The packed blocks of some groups, which go through their bands in step on some threads.
template <class T>
class PackedGroups {
 public:
  PackedGroups(const AttentionWork& work, const BlockPlan<T>& plan, const AttentionHost& host,
               int64_t most_groups, int threads)
      : work_(work), plan_(plan), host_(host), threads_(threads) {
    const int64_t blocks = most_groups * plan.blocks, bands = work.is_backward ? blocks : threads;
    bands_offset_ = blocks * plan.block_size;
    memory_ = static_cast<T*>(host.allocate((bands_offset_ + bands * plan.band_size) * sizeof(T)));
  }
  PackedGroups(const PackedGroups&) = delete;
  ~PackedGroups() { std::free(memory_); }

  bool has_memory() const { return memory_; }

  // Takes `count` groups, which are `stride` apart.
  void pack(int64_t first, int64_t count, int64_t stride) {
    first_ = first, count_ = count, stride_ = stride;
    for_each_block(plan_.blocks,
                   [&](const KeyBlock<T>& block, int64_t group) { block.pack(head_of(group, 0)); });
  }

  // Takes the queries from `begin` to `end` of one head of each group.
  void attend(int64_t head, int64_t begin, int64_t end) const {
    // A causal band sees as far as its last row does, so short sequences have narrower ones.
    const int64_t most = work_.is_causal && work_.keys <= 256 ? kBandRows / 2 : kBandRows;
    for (int64_t first = begin; first < end; first += most)
      attend_band(head, first, min(most, end - first));
  }

  // All of backward, for the groups that were packed.
  void differentiate() const {
    for (int64_t head = 0; head < work_.heads; ++head) attend(head, 0, work_.queries);
    for_each_block(plan_.blocks, [&](const KeyBlock<T>& block, int64_t group) {
      block.write_gradients(head_of(group, 0));
    });
  }

 private:
  using W = AttentionWork;
  using P = Products<T>;

  HeadOperands<T> head_of(int64_t group, int64_t head) const {
    return {work_, first_ + group * stride_, head};
  }

  KeyBlock<T> block_of(int64_t group, int64_t index, int64_t thread = 0) const {
    const int64_t place = group * plan_.blocks + index;
    T* const band =
        memory_ + bands_offset_ + (work_.is_backward ? place : thread) * plan_.band_size;
    return {work_, plan_, index, memory_ + place * plan_.block_size, band};
  }

  void on_threads(int64_t count, const auto& visit) const {
    if (threads_ == 1) visit(0, count);
    else in_pieces(host_.parallel_for, count, 1, visit);
  }

  // Visits the first `blocks` of each group. They are dealt out in turn, which balances a causal
  // band, and leaves each block in one core's cache.
  void for_each_block(int64_t blocks, auto visit) const {
    on_threads(threads_, [&](int64_t begin, int64_t end) {
      for (int64_t thread = begin; thread < end; ++thread) {
        for (int64_t i = thread; i < count_ * blocks; i += threads_) {
          const int64_t index = count_ == 1 ? i : i / count_, group = i - index * count_;
          visit(block_of(group, index, thread), group);
        }
      }
    });
  }

  void attend_band(int64_t head, int64_t first, int64_t rows) const {
    const Band<T> own{head_of(0, head), first, rows};
    const auto band_of = [&](int64_t group) {
      return group ? Band<T>{head_of(group, head), first, rows} : own;
    };
    const int64_t last_key = work_.is_causal ? min(first + rows, work_.keys) - 1 : work_.keys - 1;
    const int64_t blocks = last_key / plan_.keys + 1;
    for_each_block(blocks,
                   [&](const KeyBlock<T>& block, int64_t group) { block.score(band_of(group)); });
    for (int64_t group = 0; group < count_; ++group) {
      join_softmax<T>(blocks, rows, work_.p,
                      [&](int64_t b) -> RowSums<T>& { return block_of(group, b).sums(); });
    }
    if (work_.is_backward) {
      for_each_block(blocks, [&](const KeyBlock<T>& block, int64_t group) {
        block.differentiate(band_of(group));
      });
    }
    on_threads(count_, [&](int64_t begin, int64_t end) {
      for (int64_t group = begin; group < end; ++group) finish(band_of(group), group, blocks);
    });
  }

  // Adds up the blocks' terms in order, and writes the band's result or its gradients.
  void finish(const Band<T>& band, int64_t group, int64_t blocks) const {
    const int64_t pitch = work_.is_backward ? plan_.width_pitch : plan_.value_pitch;
    T* const total = block_of(group, 0).partial();
    for (int64_t b = 0; b < blocks; ++b) {
      const KeyBlock<T> block = block_of(group, b);
      T* const term = block.partial();
      for (int64_t row = 0; !work_.is_backward && row < band.rows; ++row)
        P::scale(term + row * pitch, term + row * pitch, pitch, block.sums().factor[row]);
      for (int64_t i = 0; b > 0 && i < band.rows * pitch; ++i) total[i] += term[i];
      if (work_.part[W::kDmask].data) block.add_mask_gradient(band);
    }
    if (work_.is_backward) {
      const T scale = plan_.q_scale * plan_.score_scale;
      band.head.write(W::kDq, band.first, band.rows, work_.width, total, scale);
    } else {
      band.head.write(W::kResult, band.first, band.rows, work_.value_width, total, 1);
    }
  }

  const AttentionWork& work_;
  const BlockPlan<T>& plan_;
  const AttentionHost& host_;
  const int threads_;
  T* memory_;
  int64_t bands_offset_, first_ = 0, count_ = 0, stride_ = 0;
};

template <class T>
class Attention {
 public:
  Attention(const AttentionWork& work, const AttentionHost& host)
      : work_(work), host_(host), plan_(work) {
    // Groups that add to the same elements of the mask's gradient make a chain, which runs in
    // order.
    int axes = 0;
    for (const bool is_chained : {false, true}) {
      for (int i = 0; i < work.axes; ++i) {
        const W::Axis& axis = work.axis[i];
        if (is_chained != (work.part[W::kDmask].data && !axis.stride[W::kDmask])) continue;
        work_.axis[axes++] = axis;
        (is_chained ? chain_length_ : chains_) *= axis.size;
      }
    }
  }

  // Returns false if there was no memory.
  bool run() const {
    const int64_t units = work_.is_backward ? chains_ : chains_ * work_.heads * bands_;
    const bool shares_blocks = host_.threads > 1 && plan_.blocks > 1 &&
                               (plan_.blocks > kBlocksPerThread || units < host_.threads);
    if (shares_blocks) return run_in_step();
    const int64_t rows = work_.is_backward ? chain_length_ * work_.heads * work_.queries
                                           : min(work_.queries, kBandRows);
    bool had_memory = true;
    const auto visit = [&](int64_t begin, int64_t end) {
      if (!run_alone(begin, end)) __atomic_store_n(&had_memory, false, __ATOMIC_RELAXED);
    };
    in_pieces(host_.parallel_for, units, max(kGrain / rows / work_.keys, 1), visit);
    return had_memory;
  }

 private:
  using W = AttentionWork;
  static constexpr int64_t kBlocksPerThread = 4;  // the most that are held, beyond one group's
  static constexpr int64_t kGrain = 8192;         // weights that are worth waking a thread for

  // On this thread. Forward's units are the bands of each head, and backward's the chains.
  bool run_alone(int64_t begin, int64_t end) const {
    PackedGroups<T> packed(work_, plan_, host_, 1, 1);
    if (!packed.has_memory()) return false;
    if (work_.is_backward) {
      for (int64_t group = begin * chain_length_; group < end * chain_length_; ++group)
        packed.pack(group, 1, 0), packed.differentiate();
      return true;
    }
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t heads = unit / bands_, first = unit % bands_ * kBandRows;
      if (unit == begin || unit % (bands_ * work_.heads) == 0)
        packed.pack(heads / work_.heads, 1, 0);
      packed.attend(heads % work_.heads, first, min(first + kBandRows, work_.queries));
    }
    return true;
  }

  // On all the threads, a few chains at a time.
  bool run_in_step() const {
    const int64_t most = min(max(kBlocksPerThread * host_.threads / plan_.blocks, 1), chains_);
    PackedGroups<T> packed(work_, plan_, host_, most, int(min(most * plan_.blocks, host_.threads)));
    if (!packed.has_memory()) return false;
    for (int64_t chain = 0; chain < chains_; chain += most) {
      for (int64_t link = 0; link < chain_length_; ++link) {
        packed.pack(chain * chain_length_ + link, min(most, chains_ - chain), chain_length_);
        if (work_.is_backward) packed.differentiate();
        for (int64_t head = 0; !work_.is_backward && head < work_.heads; ++head)
          packed.attend(head, 0, work_.queries);
      }
    }
    return true;
  }

  AttentionWork work_;  // with the chains' axes last
  const AttentionHost& host_;
  const BlockPlan<T> plan_;
  const int64_t bands_ = round_up(work_.queries, kBandRows) / kBandRows;
  int64_t chains_ = 1, chain_length_ = 1;
};

}  // namespace torchrand::TR_TARGET
