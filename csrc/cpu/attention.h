// One thread's share of attention with dropout. It holds one group's keys and values, and takes the
// queries a band at a time. A band has whole rows, so backward finds the weights again with a plain
// softmax, and needs nothing from forward.
#pragma once

#include "cpu/attention_rows.h"
#include "cpu/products.h"

namespace torchrand::TR_TARGET {

template <class T>
class Attention {
 public:
  Attention(const AttentionWork& work, void* memory) : work_(work), rows_(work) {
    const int64_t keys = round_up(work.keys, P::kPanel), is_backward = work.is_backward;
    // A pitch of an odd number of cache lines keeps a column's elements from evicting each other.
    band_.pitch = round_up(round_up(keys, kLanes) + kLanes, 2 * kLine) + kLine;
    const std::pair<T**, int64_t> buffers[] = {
        {&band_.scores, kAttentionBand * band_.pitch},
        {&band_.by_weights, kAttentionBand * band_.pitch * is_backward},
        {&q_, kAttentionBand * width_},
        {&result_, kAttentionBand * value_width_},
        {&dq_, kAttentionBand * width_ * is_backward},
        {&panel_, P::kPanel * max(width_, value_width_)},
        {&k_columns_, keys * width_},
        {&v_, keys * value_width_},  // by columns in backward
        {&k_, keys * width_ * is_backward},
        {&dk_, keys * width_ * is_backward},
        {&dv_, keys * value_width_ * is_backward}};
    for (const auto& [buffer, size] : buffers) {
      *buffer = size && memory ? static_cast<T*>(memory) + used_ : nullptr;
      used_ += round_up(size, kLine);
    }
  }

  // Forward's units are the bands of kAttentionBand queries, and backward's the groups of heads.
  // It returns the bytes of memory that it needs.
  int64_t run(int64_t begin, int64_t end) {
    const int64_t bands = round_up(work_.queries, kAttentionBand) / kAttentionBand;
    for (int64_t unit = begin; unit < end; ++unit) {
      if (work_.is_backward) {
        backward(unit);
        continue;
      }
      const int64_t heads = unit / bands, first = unit % bands * kAttentionBand;
      band_.head = head_of(heads / work_.heads, heads % work_.heads);
      if (unit == begin || unit % (bands * work_.heads) == 0) {
        read_columns(k_columns_, W::kK, work_.width, T(work_.by_k));
        read(v_, W::kV, 0, work_.keys, work_.value_width, 1);
      }
      for_bands(first, min(first + kAttentionBand, work_.queries), [&] { forward(); });
    }
    return used_ * sizeof(T);
  }

 private:
  using W = AttentionWork;
  using P = Products<T>;
  static constexpr int64_t kLine = 64 / sizeof(T);

  static int64_t padded(int64_t width) { return round_up(width, max(P::kVector, 4)); }

  Head head_of(int64_t group, int64_t head) const {
    Head found;
    for (int k = 0; k < W::kParts; ++k) found.at[k] = head * work_.part[k].head;
    for (int i = work_.axes - 1; i >= 0; group /= work_.axis[i--].size) {
      const int64_t index = group % work_.axis[i].size;
      for (int k = 0; k < W::kParts; ++k) found.at[k] += index * work_.axis[i].stride[k];
    }
    return found;
  }

  // Calls use(the first element of a row of this head, the stride), with the part's dtype.
  void with_rows(int part, int64_t first, int64_t count, auto use) const {
    const W::Matrix& matrix = work_.part[part];
    with_storage<kFloating>(matrix.dtype, [&]<class Stored>(Stored) {
      Stored* row = static_cast<Stored*>(matrix.data) + band_.head.at[part] + first * matrix.row;
      for (int64_t i = 0; i < count; ++i) use(i, row + i * matrix.row, matrix.column);
    });
  }

  void read(T* to, int part, int64_t first, int64_t count, int64_t width, T factor) const {
    const int64_t pitch = padded(width);
    with_rows(part, first, count, [&]<class Stored>(int64_t i, const Stored* from, int64_t stride) {
      T* const row = to + i * pitch;
      if (stride == 1 && std::is_same_v<Stored, T>) {
        P::scale(row, reinterpret_cast<const T*>(from), width, factor);
      } else {
        gather(row, from, Rows(width, stride));
        P::scale(row, row, width, factor);
      }
      for (int64_t j = width; j < pitch; ++j) row[j] = 0;
    });
  }

  // It scales `from` in place, by factor_of(row).
  void write(int part, int64_t first, int64_t count, int64_t width, T* from, auto factor_of) const {
    with_rows(part, first, count, [&]<class Stored>(int64_t i, Stored* to, int64_t stride) {
      T* const row = from + i * padded(width);
      const T factor = factor_of(i);
      if (stride == 1 && std::is_same_v<Stored, T>) {
        P::scale(reinterpret_cast<T*>(to), row, width, factor);
      } else {
        P::scale(row, row, width, factor);
        scatter(to, row, Rows(width, stride));
      }
    });
  }

  // Reads the keys or the values as the panels of their transpose.
  void read_columns(T* to, int part, int64_t width, T factor, T* by_rows = nullptr) const {
    const int64_t pitch = padded(width), starts[] = {0, pitch, 2 * pitch, 3 * pitch};
    for (int64_t first = 0; first < work_.keys; first += P::kPanel, to += P::kPanel * pitch) {
      T* const rows = by_rows ? by_rows + first * pitch : panel_;
      const int64_t count = min(work_.keys - first, P::kPanel);
      read(rows, part, first, count, width, factor);
      for (int64_t i = count * pitch; i < P::kPanel * pitch; ++i) rows[i] = 0;
      for (int i = 0; i < P::kPanel; i += 4) {
        for (int64_t j = 0; j < pitch; j += 4)
          transpose_square<4>(to + j * P::kPanel + i, P::kPanel, rows + i * pitch + j, starts);
      }
    }
  }

  // A causal band sees as far as its last row does, so short sequences have narrower ones.
  void for_bands(int64_t begin, int64_t end, auto visit) {
    const int64_t most = work_.is_causal && work_.keys <= 256 ? kAttentionBand / 2 : kAttentionBand;
    for (band_.first = begin; band_.first < end; band_.first += most) {
      band_.rows = min(most, end - band_.first);
      band_.seen = work_.is_causal ? min(band_.first + band_.rows, work_.keys) : work_.keys;
      read(q_, W::kQ, band_.first, band_.rows, work_.width, T(work_.by_q));
      times_columns(band_.scores, q_, k_columns_, work_.width);
      visit();
    }
  }

  void times_columns(T* out, const T* rows, const T* columns, int64_t width) const {
    const int64_t pitch = padded(width);
    P::multiply(out, band_.pitch, false, {rows, pitch, 1}, {columns, P::kPanel, P::kPanel * pitch},
                band_.rows, round_up(band_.seen, P::kVector), width);
  }

  void weighted_sum(T* out, const T* weights, const T* rows, int64_t pitch) const {
    P::multiply(out, pitch, false, {weights, band_.pitch, 1}, {rows, pitch}, band_.rows, pitch,
                band_.seen);
  }

  void add_for_keys(T* out, const T* weights, const T* rows, int64_t pitch) const {
    P::multiply(out, pitch, true, {weights, 1, band_.pitch}, {rows, pitch}, band_.seen, pitch,
                band_.rows);
  }

  void forward() {
    rows_.template run<false>(band_);
    weighted_sum(result_, band_.scores, v_, value_width_);
    write(W::kResult, band_.first, band_.rows, work_.value_width, result_,
          [&](int64_t row) { return band_.factors[row]; });
  }

  void backward(int64_t group) {
    band_.head = head_of(group, 0);
    read_columns(k_columns_, W::kK, work_.width, T(work_.by_k), k_);
    read_columns(v_, W::kV, work_.value_width, 1);
    memset(dk_, 0, work_.keys * width_ * sizeof(T));
    memset(dv_, 0, work_.keys * value_width_ * sizeof(T));
    for (int64_t head = 0; head < work_.heads; ++head) {
      band_.head = head_of(group, head);
      for_bands(0, work_.queries, [&] {
        read(result_, W::kResult, band_.first, band_.rows, work_.value_width, 1);
        times_columns(band_.by_weights, result_, v_, work_.value_width);
        rows_.template run<true>(band_);
        add_for_keys(dv_, band_.scores, result_, value_width_);
        add_for_keys(dk_, band_.by_weights, q_, width_);
        weighted_sum(dq_, band_.by_weights, k_, width_);
        write(W::kDq, band_.first, band_.rows, work_.width, dq_,
              [&](int64_t) { return T(work_.by_q); });
      });
    }
    write(W::kDk, 0, work_.keys, work_.width, dk_, [&](int64_t) { return T(work_.by_k); });
    write(W::kDv, 0, work_.keys, work_.value_width, dv_, [](int64_t) { return T(1); });
  }

  const AttentionWork& work_;
  const int64_t width_ = padded(work_.width), value_width_ = padded(work_.value_width);
  AttentionRows<T> rows_;
  Band<T> band_;
  int64_t used_ = 0;
  T *q_, *result_, *dq_, *panel_, *k_columns_, *v_, *k_, *dk_, *dv_;
};

}  // namespace torchrand::TR_TARGET
