// A block of one group's keys and values, packed for the matrix products, and those products with a
// band of queries.
#pragma once

#include "cpu/attention_rows.h"

namespace torchrand::TR_TARGET {

// How a pass cuts the keys into blocks, and where a block's buffers lie. It depends on nothing but
// the shapes, the dtypes and the CPU.
template <class T>
struct BlockPlan {
  using W = AttentionWork;
  using P = Products<T>;
  enum Buffer {
    // These hold one band, and forward reuses them for other blocks.
    kScores,
    kGradWeights,
    kQ,
    kGradResult,
    kPairs,  // rows of bfloat16, packed two to an element
    kPanel,  // rows on their way to being transposed
    // These belong to one block.
    kKColumns,  // its keys, transposed
    kV,
    kK,
    kDk,
    kDv,
    kPartial,  // its term of the band's result, or of the queries' gradient
    kSums,     // its RowSums
    kBuffers
  };

  int64_t blocks;
  int64_t keys;                             // in each block, though the last may have fewer
  int64_t pitch, width_pitch, value_pitch;  // of the rows of scores, of keys and of values
  int64_t offset[kBuffers], band_size = 0, block_size = 0;
  // If the CPU multiplies bfloat16 directly, the queries and keys must stay bfloat16 numbers. They
  // then take only the powers of two in their scales, which is exact, and `score_scale` is the
  // rest.
  bool multiplies_bfloat16;
  T q_scale, k_scale, score_scale = 1;

  explicit BlockPlan(const W& work)
      : width_pitch(HeadOperands<T>::pitch_of(work.width)),
        value_pitch(HeadOperands<T>::pitch_of(work.value_width)),
        q_scale(T(work.q_scale)),
        k_scale(T(work.k_scale)) {
    blocks = (work.keys + kTile - 1) / kTile;
    keys = round_up((work.keys + blocks - 1) / blocks, blocks == 1 ? P::kPanel : 64);
    blocks = (work.keys + keys - 1) / keys;
    // A pitch of an odd number of cache lines keeps a column's elements from evicting each other.
    pitch = round_up(round_up(keys, kLanes) + kLanes, 2 * kLine) + kLine;
    choose_pairs(work);
    lay_out(work.is_backward);
  }

 private:
  static constexpr int64_t kLine = 64 / sizeof(T);

  void choose_pairs(const W& work) {
    multiplies_bfloat16 =
        P::multiplies_pairs() && __builtin_isnormal(q_scale) && __builtin_isnormal(k_scale);
    for (const int part : {W::kQ, W::kK, W::kV, W::kResult})
      multiplies_bfloat16 = multiplies_bfloat16 && work.part[part].dtype == DType::kBFloat16;
    if (!multiplies_bfloat16) return;
    for (T* scale : {&q_scale, &k_scale}) {
      const T power = T(reinterpret<float>(reinterpret<uint32_t>(float(*scale)) & 0xFF800000));
      score_scale *= *scale / power, *scale = power;
    }
  }

  void lay_out(int64_t is_backward) {
    const int64_t widest = max(width_pitch, value_pitch);
    int64_t size[kBuffers];
    size[kScores] = kBandRows * pitch;
    size[kGradWeights] = size[kScores] * is_backward;
    size[kQ] = kBandRows * width_pitch;
    size[kGradResult] = kBandRows * value_pitch * is_backward;
    size[kPairs] = max(kBandRows, P::kPanel) * widest / 2 * multiplies_bfloat16;
    size[kPanel] = P::kPanel * widest;
    size[kKColumns] = keys * width_pitch >> multiplies_bfloat16;
    size[kV] =
        keys * value_pitch >> (multiplies_bfloat16 && is_backward);  // by columns in backward
    size[kK] = size[kDk] = keys * width_pitch * is_backward;
    size[kDv] = keys * value_pitch * is_backward;
    size[kPartial] = kBandRows * (is_backward ? width_pitch : value_pitch);
    size[kSums] = sizeof(RowSums<T>) / sizeof(T);
    for (int i = 0; i < kBuffers; ++i) {
      int64_t& used = i < kKColumns ? band_size : block_size;
      offset[i] = used, used += round_up(size[i], kLine);
    }
  }
};

// It only points at its memory, so any thread can make one for any block.
template <class T>
class KeyBlock {
 public:
  KeyBlock(const AttentionWork& work, const BlockPlan<T>& plan, int64_t index, T* block_memory,
           T* band_memory)
      : work_(work),
        plan_(plan),
        first_(index * plan.keys),
        count_(min(plan.keys, work.keys - first_)),
        block_memory_(block_memory),
        band_memory_(band_memory) {}

  RowSums<T>& sums() const { return *reinterpret_cast<RowSums<T>*>(buffer(Plan::kSums)); }
  // This block's term of a band's result, before its rows' factors, or of the queries' gradient.
  T* partial() const { return buffer(Plan::kPartial); }

  void pack(const HeadOperands<T>& group) const {
    T* const k = work_.is_backward ? buffer(Plan::kK) : nullptr;
    read_columns(group, buffer(Plan::kKColumns), W::kK, work_.width, plan_.k_scale, k);
    if (!work_.is_backward)
      return group.read(buffer(Plan::kV), W::kV, first_, count_, work_.value_width, 1);
    read_columns(group, buffer(Plan::kV), W::kV, work_.value_width, 1, nullptr);
    memset(buffer(Plan::kDk), 0, count_ * plan_.width_pitch * sizeof(T));
    memset(buffer(Plan::kDv), 0, count_ * plan_.value_pitch * sizeof(T));
  }

  // All that a band needs of this block before join_softmax.
  void score(const Band<T>& band) const {
    ScoreDropper<T> dropper(work_);
    const Scores<T> scores = scores_of(band);
    T *const q = buffer(Plan::kQ), *const grad = buffer(Plan::kGradResult);
    band.head.read(q, W::kQ, band.first, band.rows, work_.width, plan_.q_scale);
    times_columns(scores.values, band, q, Plan::kKColumns, work_.width, plan_.score_scale);
    if (!work_.is_backward) {
      dropper.template run<false>(band, scores, sums());
      return weighted_sum(band, scores.values, Plan::kV, plan_.value_pitch);
    }
    band.head.read(grad, W::kResult, band.first, band.rows, work_.value_width, 1);
    times_columns(scores.grad_weights, band, grad, Plan::kV, work_.value_width, 1);
    dropper.template run<true>(band, scores, sums());
  }

  // The rest of a band's backward, after join_softmax.
  void differentiate(const Band<T>& band) const {
    const Scores<T> scores = scores_of(band);
    differentiate_softmax(scores, band.rows, sums());
    add_for_keys(Plan::kDv, band, scores.values, Plan::kGradResult, plan_.value_pitch);
    add_for_keys(Plan::kDk, band, scores.grad_weights, Plan::kQ, plan_.width_pitch);
    weighted_sum(band, scores.grad_weights, Plan::kK, plan_.width_pitch);
  }

  void add_mask_gradient(const Band<T>& band) const {
    const Scores<T> scores = scores_of(band);
    const W::Matrix& mask = work_.part[W::kDmask];
    for (int64_t row = 0; row < band.rows; ++row) {
      const T* const gradients = scores.grad_weights + row * scores.pitch;
      T* const total =
          static_cast<T*>(mask.data) + band.head.offset(W::kDmask, band.first + row, first_);
      for (int64_t i = 0; i < scores.seen; ++i) total[i * mask.column] += gradients[i];
    }
  }

  void write_gradients(const HeadOperands<T>& group) const {
    const T scale = plan_.k_scale * plan_.score_scale;
    group.write(W::kDk, first_, count_, work_.width, buffer(Plan::kDk), scale);
    group.write(W::kDv, first_, count_, work_.value_width, buffer(Plan::kDv), 1);
  }

 private:
  using W = AttentionWork;
  using P = Products<T>;
  using Plan = BlockPlan<T>;

  T* buffer(int which) const {
    return (which < Plan::kKColumns ? band_memory_ : block_memory_) + plan_.offset[which];
  }

  // A causal band sees as far as its last row does.
  int64_t seen_by(const Band<T>& band) const {
    return work_.is_causal ? min(band.first + band.rows - first_, count_) : count_;
  }

  Scores<T> scores_of(const Band<T>& band) const {
    return {first_, seen_by(band), plan_.pitch, buffer(Plan::kScores),
            work_.is_backward ? buffer(Plan::kGradWeights) : nullptr};
  }

  // Reads the keys or the values as the panels of their transpose, and into `as_rows` if given.
  void read_columns(const HeadOperands<T>& group, T* to, int part, int64_t width, T factor,
                    T* as_rows) const {
    const int64_t pitch = group.pitch_of(width), depth = pitch >> plan_.multiplies_bfloat16;
    const int64_t starts[] = {0, depth, 2 * depth, 3 * depth};
    for (int64_t done = 0; done < count_; done += P::kPanel, to += P::kPanel * depth) {
      T* rows = as_rows ? as_rows + done * pitch : buffer(Plan::kPanel);
      const int64_t count = min(count_ - done, P::kPanel), needed = round_up(count, P::kVector);
      group.read(rows, part, first_ + done, count, width, factor);
      const int64_t squared = round_up(needed, 4);
      memset(rows + count * pitch, 0, (squared - count) * pitch * sizeof(T));
      if (plan_.multiplies_bfloat16) rows = P::pair_up(buffer(Plan::kPairs), rows, squared * pitch);
      for (int i = 0; i < squared; i += 4) {
        for (int64_t j = 0; j < (plan_.multiplies_bfloat16 ? (width + 1) / 2 : width); j += 4)
          transpose_square<4>(to + j * P::kPanel + i, P::kPanel, rows + i * depth + j, starts);
      }
    }
  }

  // `factor` is 1 unless the products are of pairs.
  void times_columns(T* out, const Band<T>& band, const T* rows, int columns, int64_t width,
                     T factor) const {
    const int64_t pitch = band.head.pitch_of(width), depth = pitch >> plan_.multiplies_bfloat16;
    const int64_t seen = round_up(seen_by(band), P::kVector);
    const typename P::Right right{buffer(columns), P::kPanel, P::kPanel * depth};
    if (!plan_.multiplies_bfloat16)
      return P::multiply({out, plan_.pitch}, {rows, pitch, 1}, right, band.rows, seen, width);
    const T* const pairs = P::pair_up(buffer(Plan::kPairs), rows, band.rows * pitch);
    P::template multiply<true>({out, plan_.pitch, false, factor}, {pairs, depth, 1}, right,
                               band.rows, seen, (width + 1) / 2);
  }

  void weighted_sum(const Band<T>& band, const T* weights, int rows, int64_t pitch) const {
    P::multiply({partial(), pitch}, {weights, plan_.pitch, 1}, {buffer(rows), pitch}, band.rows,
                pitch, seen_by(band));
  }

  void add_for_keys(int total, const Band<T>& band, const T* weights, int rows,
                    int64_t pitch) const {
    P::multiply({buffer(total), pitch, true}, {weights, 1, plan_.pitch}, {buffer(rows), pitch},
                seen_by(band), pitch, band.rows);
  }

  const AttentionWork& work_;
  const Plan& plan_;
  const int64_t first_, count_;  // of its keys
  T *const block_memory_, *const band_memory_;
};

}  // namespace torchrand::TR_TARGET
