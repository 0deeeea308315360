// One thread's pass over tiles: load, call the kernel, retry what it rejected, store.
#pragma once

#include "core/argmax.h"
#include "core/float_mode.h"
#include "cpu/kernel.h"

namespace torchrand::TR_TARGET {

class Worker {
 public:
  Worker(const Work& work, const Signature& signature, const Kernel& kernel)
      : work_(work), signature_(signature), kernel_(kernel), planes_(work) {
    buffers_.format = format_of(work.dtype[kOut]);
    buffers_.varying = has_tensor_params(work);
    for (int i = 0; i < signature.params; ++i) {
      buffers_.params[i] = params_[i];
      if (work.data[kParam + i]) continue;
      for (int k = 0; k < (buffers_.varying ? kTile : kLanes); ++k)
        params_[i][k] = work.constant[i];
    }
  }

  bool varying() const { return buffers_.varying; }
  bool constants_valid() const { return !kernel_.invalid(buffers_, 0, 1); }

  // The least position of the tile with invalid parameters, or INT64_MAX.
  int64_t find_invalid(const Tile& tile) {
    read_params(tile);
    int64_t least = INT64_MAX;
    if (!kernel_.invalid(buffers_, 0, tile.size())) return least;
    for (int at = 0; at < tile.size(); at += kLanes) {
      uint64_t invalid = kernel_.invalid(buffers_, at, at + 1);
      for (; invalid; invalid &= invalid - 1) {
        const int i = min(at + __builtin_ctzll(invalid), tile.size() - 1);
        least = min(least, tile.offset(kPosition, i / tile.columns.size, i % tile.columns.size));
      }
    }
    return least;
  }

  void draw(const Tile& tile) {
    if (signature_.takes_argmax) return can_sift(tile) ? sift(tile) : take_argmax(tile);
    if (signature_.packs) return pack(tile);
    if (is_direct_ && draw_rows(tile)) return;
    compute(tile, usable_in_place(tile, kOut, signature_.value));
    if (buffers_.out == values_) write_tile(work_, tile, signature_.value, values_);
  }

  // Each of the tile's elements is a line of this length.
  void draw_lines(const Tile& tile, int64_t length) {
    prepare_once();
    planes_.start(tile);
    kernel_.lines(buffers_, planes_, work_, tile, length);
  }

  // A dropout's tile, each of whose rows stands for several.
  void draw_repeated(const Tile& tile, Repeats repeats) {
    prepare_once();
    planes_.start(tile);
    kernel_.rows(buffers_, planes_, work_, tile, repeats);
  }

 private:
  typedef uint64_t __attribute__((may_alias)) Cell;  // holds any kernel type

  // The operand's own memory if the kernel can work on it, else null.
  char* usable_in_place(const Tile& tile, int operand, DType type) {
    if (!tile.is_dense(operand)) return nullptr;
    char* const memory = lanes_of(work_, tile, operand, type);
    expect(tile, operand, !memory);
    return memory;
  }

  // Of a dense operand. One that is read into a buffer is next needed a tile later.
  void expect(const Tile& tile, int operand, bool is_copied) {
    Upcoming& upcoming = planes_.upcoming;
    const int bytes = tile.size() * size_of(work_.dtype[operand]);
    upcoming.is_copied |= is_copied;
    const bool is_read = is_copied && operand != kOut;
    upcoming.ranges[upcoming.count++] = {address_of(work_, tile, operand) + is_read * bytes, bytes};
  }

  void read_input(const Tile& tile, int i, DType type) {
    if ((buffers_.inputs[i] = usable_in_place(tile, kInput + i, type))) return;
    read_tile(work_, tile, kInput + i, type, inputs_[i]);
    buffers_.inputs[i] = inputs_[i];
  }

  void read_params(const Tile& tile) {
    for (int i = 0; i < signature_.params; ++i) {
      const int operand = kParam + i;
      if (!work_.data[operand]) continue;
      const char* const narrow =
          kernel_.takes_narrow_params ? lanes_of(work_, tile, operand, DType::kFloat32) : nullptr;
      buffers_.is_narrow[i] = narrow;
      buffers_.params[i] = params_[i];
      if (narrow) buffers_.params[i] = narrow;
      else read_tile(work_, tile, operand, signature_.param, params_[i]);
    }
  }

  void prepare_once() {
    if (!prepared_) kernel_.prepare(buffers_, 0), prepared_ = true;
  }

  // Returns false for a tile that the general path takes as fast, or that only it can take.
  bool draw_rows(const Tile& tile) {
    const bool is_dense = tile.is_dense(kOut) && tile.is_dense(kInput);
    if ((is_dense ? tile.size() : tile.columns.size) % kLanes) return false;
    if (is_dense && work_.dtype[kOut] == signature_.value) return false;
    draw_repeated(tile, {});
    return true;
  }

  void compute(const Tile& tile, void* out) {
    buffers_.out = out ? out : values_;
    for (int i = 0; i < signature_.inputs; ++i) read_input(tile, i, signature_.value);
    if (buffers_.varying) read_params(tile);
    else prepare_once();
    for (int i = kParam; buffers_.varying && i < kOperands; ++i) {
      if (work_.data[i] && tile.is_dense(i)) expect(tile, i, true);
    }

    planes_.start(tile);
    const int rejected = kernel_.run(buffers_, planes_, tile.size());
    planes_.upcoming.clear();
    if (rejected == 0) return;
    if (size_of(signature_.value) == 4) retry<uint32_t>(rejected);
    else retry<uint64_t>(rejected);
  }

  // The sieve takes floats, and one set of parameters. It gains nothing on short rows.
  bool can_sift(const Tile& tile) const {
    constexpr DTypes kFloats = dtypes(DType::kFloat32, DType::kFloat16, DType::kBFloat16);
    return tile.rows.size == 1 && tile.columns.stride[kParam] == 0 &&
           (kFloats & dtypes(work_.dtype[kInput]));
  }

  // Scores only the classes that could beat the best that this worker has seen in their row.
  void sift(const Tile& tile) {
    if (tile.at[kOut] != leading_row_) {
      leading_row_ = tile.at[kOut], lead_ = -HUGE_VAL;
      Tile first = tile;
      first.columns.size = 1;
      read_params(first);
      kernel_.prepare(buffers_, 0);
    }
    read_input(tile, 0, DType::kFloat32);
    planes_.start(tile);
    Argmax best = kernel_.sift(buffers_, planes_, tile.size(), lead_);
    planes_.upcoming.clear();
    const int64_t first = tile.at[kPosition] % work_.axis[0].size;
    best.index += double(first), lead_ = max(lead_, best.score);
    argmax_at(work_, tile.at[kOut])[first / kTile] = best;
  }

  // A tile's columns are one segment.
  void take_argmax(const Tile& tile) {
    compute(tile, nullptr);
    const int64_t first = tile.at[kPosition] % work_.axis[0].size;
    const Cell* scores = values_;
    for (int row = 0; row < tile.rows.size; ++row) {
      Argmax best = empty_argmax();
      for (int at = 0, width = int(tile.columns.size); at < width; at += kLanes) {
        const int count = min(width - at, kLanes);
        // Few lanes hold a higher score.
        if (count < kLanes || any(!(reinterpret<double>(load<uint64_t>(scores)) <= best.score))) {
          for (int i = 0; i < count; ++i)
            update_argmax(best, reinterpret<double>(scores[i]), first + at + i);
        }
        scores += count;
      }
      argmax_at(work_, tile.at[kOut] + row * tile.rows.stride[kOut])[first / kTile] = best;
    }
  }

  // A tile's columns are one word.
  void pack(const Tile& tile) {
    compute(tile, nullptr);
    const auto* values = reinterpret_cast<const float*>(values_);
    auto* const words = reinterpret_cast<uint32_t*>(address_of(work_, tile, kOut));
    for (int row = 0; row < tile.rows.size; ++row, values += kPackedBits) {
      if (double(tile.offset(kSlack, row, 0)) < -reinterpret<double>(work_.constant[1])) continue;
      uint32_t word = 0;
      for (int at = 0; at < kPackedBits; at += kLanes)
        word |= uint32_t(lane_bits(load(values + at) > 0.0f)) << at;
      words[row * tile.rows.stride[kOut]] = word;
    }
  }

  // Gathers the rejected elements, so that their further attempts fill whole lanes.
  template <class Bits>
  void retry(int count) {
    char* const out = static_cast<char*>(buffers_.out);
    Bits values[kTile];
    uint16_t chosen[kTile];
    memcpy(chosen, buffers_.rejected, count * sizeof *chosen);
    buffers_.out = values;
    for (int attempt = 1; count && attempt < kMaxAttempts; ++attempt) {
      for (int p = 0; p < signature_.params; ++p) {
        if (!work_.data[kParam + p]) continue;
        for (int i = 0; i < count; ++i) params_[p][i] = params_[p][buffers_.rejected[i]];
        for (int i = count; i % kLanes; ++i) params_[p][i] = params_[p][0];
      }
      planes_.retry(chosen, count);
      const int left = kernel_.run(buffers_, planes_, count);
      for (int i = 0; i < count; ++i)
        memcpy(out + chosen[i] * sizeof(Bits), values + i, sizeof(Bits));
      for (int i = 0; i < left; ++i) chosen[i] = chosen[buffers_.rejected[i]];
      count = left;
    }
    buffers_.out = out;
  }

  const FloatMode mode_;
  const Work& work_;
  const Signature& signature_;
  const Kernel& kernel_;
  const bool is_direct_ = kernel_.rows && is_direct(work_, signature_);
  bool prepared_ = false;
  int64_t leading_row_ = -1;  // the row that was last sifted, and its best score
  double lead_;
  Buffers buffers_;
  Planes planes_;
  alignas(64) Cell values_[kTile], inputs_[kMaxInputs][kTile], params_[kMaxParams][kTile];
};

}  // namespace torchrand::TR_TARGET
