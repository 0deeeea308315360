// Moves rows of attention's operands, of any dtype and strides, to and from dense buffers.
#pragma once

#include "core/attention_work.h"
#include "cpu/products.h"
#include "cpu/runs.h"
#include "cpu/transfer.h"

namespace torchrand::TR_TARGET {

// The matrices of one head.
template <class T>
class HeadOperands {
 public:
  using W = AttentionWork;
  using P = Products<T>;

  // `head` counts within its group, and `group` over all the axes.
  HeadOperands(const W& work, int64_t group, int64_t head) : work_(work) {
    for (int k = 0; k < W::kParts; ++k) at_[k] = head * work.part[k].head;
    for (int i = work.axes - 1; i >= 0; group /= work.axis[i--].size) {
      const int64_t index = group % work.axis[i].size;
      for (int k = 0; k < W::kParts; ++k) at_[k] += index * work.axis[i].stride[k];
    }
  }

  // How far apart a buffer's rows of this width are.
  static int64_t pitch_of(int64_t width) { return round_up(width, max(P::kVector, 4)); }

  int64_t offset(int part, int64_t row, int64_t column) const {
    return at_[part] + row * work_.part[part].row + column * work_.part[part].column;
  }

  // Reads `count` rows times `factor`, and pads each with zeros.
  void read(T* to, int part, int64_t first, int64_t count, int64_t width, T factor) const {
    const int64_t pitch = pitch_of(width);
    with_rows(part, first, count, [&]<class Stored>(int64_t i, const Stored* from, int64_t stride) {
      T* const row = to + i * pitch;
      P::clear_vector(row + pitch - P::kVector);
      for (int64_t j = width; j < pitch - P::kVector; ++j) row[j] = 0;
      if (stride == 1 && std::is_same_v<Stored, T>) {
        P::scale(row, reinterpret_cast<const T*>(from), width, factor);
      } else {
        gather(row, from, Rows(width, stride));
        P::scale(row, row, width, factor);
      }
    });
  }

  // Writes `count` rows times `factor`. It may overwrite `from`.
  void write(int part, int64_t first, int64_t count, int64_t width, T* from, T factor) const {
    with_rows(part, first, count, [&]<class Stored>(int64_t i, Stored* to, int64_t stride) {
      T* const row = from + i * pitch_of(width);
      if (stride == 1 && std::is_same_v<Stored, T>) {
        P::scale(reinterpret_cast<T*>(to), row, width, factor);
      } else {
        P::scale(row, row, width, factor);
        scatter(to, row, Rows(width, stride));
      }
    });
  }

 private:
  // Calls use(i, the first element of row `first + i`, the stride), with the part's dtype.
  void with_rows(int part, int64_t first, int64_t count, auto use) const {
    const W::Matrix& matrix = work_.part[part];
    with_storage<kFloating>(matrix.dtype, [&]<class Stored>(Stored) {
      Stored* row = static_cast<Stored*>(matrix.data) + offset(part, first, 0);
      for (int64_t i = 0; i < count; ++i) use(i, row + i * matrix.row, matrix.column);
    });
  }

  const W& work_;
  int64_t at_[W::kParts];
};

}  // namespace torchrand::TR_TARGET
