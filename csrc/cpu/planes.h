// A tile's share of the stream. Plane j holds word j of every element's column, in the tile's
// order, and is computed when a kernel first asks for it.
#pragma once

#include "cpu/blocks.h"
#include "cpu/transfer.h"

namespace torchrand::TR_TARGET {

// Blocks are written as words and may be read as halfwords.
typedef uint16_t __attribute__((may_alias)) Halfword;

class Planes {
 public:
  Upcoming upcoming;

  explicit Planes(const Work& work) : work_(work) {}

  // Serves the tile's first attempt.
  void start(const Tile& tile) {
    tile_ = &tile, chosen_ = nullptr, count_ = tile.size(), first_word_ = 0;
    forget();
  }

  // Serves the next attempt, of the chosen elements only.
  void retry(const uint16_t* chosen, int count) {
    chosen_ = chosen, count_ = count, first_word_ += kAttemptWords;
    forget();
  }

  TR_INLINE const uint32_t* words(int j) {
    if (TR_RARELY(!plane_[j])) compute(j, j);
    return plane_[j];
  }

  TR_INLINE const uint16_t* halfwords() {
    if (TR_RARELY(!plane_[kHalfwords])) compute(kHalfwords, 0);
    return reinterpret_cast<const uint16_t*>(plane_[kHalfwords]);
  }

  // Rare planes share one buffer.
  const uint32_t* rare(int j) {
    if (!plane_[kRare] || rare_ != j) compute(kRare, kCommonWords + (rare_ = j));
    return plane_[kRare];
  }

 private:
  static constexpr int kHalfwords = kCommonWords, kRare = kHalfwords + 1, kSlots = kRare + 1;
  static constexpr int kSlack = 4 * kBatch + 64;

  void forget() {
    for (auto& plane : plane_) plane = nullptr;
  }

  TR_INLINE Place place(int64_t row, int64_t column) const {
    const auto at = [&](int operand) {
      return tile_->at[operand] + row * tile_->rows.stride[operand] +
             column * tile_->columns.stride[operand];
    };
    return place_at(work_, at(kKey), at(kPosition));
  }

  __attribute__((noinline)) void compute(int slot, int j) {
    word_ = first_word_ + j;
    if (slot == kHalfwords) plane_[slot] = fill<Halfword>(buffer_[slot]);
    else plane_[slot] = fill<uint32_t>(buffer_[slot]);
  }

  // W is a word or a halfword. The result lies in `buffer`, though maybe not at its start.
  template <class W>
  const uint32_t* fill(uint32_t* buffer) {
    W* plane = reinterpret_cast<W*>(buffer);
    const Axis &across = tile_->columns, &down = tile_->rows;
    const int width = int(across.size), height = int(down.size);
    // Only the elements that differ are computed.
    const int columns = repeats_along(across) ? 1 : width, rows = repeats_along(down) ? 1 : height;

    if (chosen_) {
      const auto where = [&](int i) {
        return height == 1 ? place(0, chosen_[i]) : place(chosen_[i] / width, chosen_[i] % width);
      };
      runs(plane, count_, 1, 1, 0, where);
    } else if (rows == 1 && runs_along(across)) {
      plane = run<W>(buffer, place(0, 0), columns);
    } else if (runs_along(across)) {
      runs(plane, rows, columns, width, 1, [&](int row) { return place(row, 0); });
    } else if (runs_along(down)) {
      runs(plane, columns, rows, 1, width, [&](int column) { return place(0, column); });
    } else if (columns == 1) {
      runs(plane, rows, 1, width, 0, [&](int row) { return place(row, 0); });
    } else {
      runs(plane, rows * columns, 1, 1, 0, [&](int i) { return place(i / width, i % width); });
    }

    for (int row = 0; !chosen_ && columns < width && row < rows; ++row) {
      W* const line = plane + row * width;
      const W shared = *line;
      for (int i = 0; i < width; ++i) line[i] = shared;
    }
    for (int done = rows; !chosen_ && done < height; done *= 2) {
      memcpy(plane + done * width, plane, min(done, height - done) * width * sizeof(W));
    }
    for (int i = count_; i % kLanes; ++i) plane[i] = plane[count_ - 1];
    return reinterpret_cast<const uint32_t*>(plane);
  }

  template <class W>
  static constexpr unsigned kPerBlock = 16 / sizeof(W);
  template <class W>
  static constexpr Tag kTag = sizeof(W) == 2 ? kTagHalfwords : kTagWords;

  // Lists the blocks of a run, and returns how far into the first one it starts.
  template <class W>
  TR_INLINE int list(Place from, int length) {
    const int skipped = int(from.position % kPerBlock<W>);
    for (int i = 0; i < skipped + length; i += kPerBlock<W>) {
      list_.add(from.seed, (from.position + i) / kPerBlock<W>);
    }
    return skipped;
  }

  // One run of consecutive positions.
  template <class W>
  W* run(uint32_t* buffer, Place from, int length) {
    const uint64_t first = from.position / kPerBlock<W>;
    const int skipped = int(from.position % kPerBlock<W>);
    const int blocks = (skipped + length + kPerBlock<W> - 1) / kPerBlock<W>;
    if (first >> 32 == (first + blocks) >> 32) {
      compute_run(buffer, from.seed, first, blocks, word_, kTag<W>, upcoming);
    } else {
      list_.clear();
      list<W>(from, length);
      list_.compute(buffer, word_, kTag<W>);
    }
    return reinterpret_cast<W*>(buffer) + skipped;
  }

  // Many runs: element i of run r goes to to[r * pitch + i * stride].
  template <class W, class Where>
  TR_INLINE void runs(W* __restrict to, int count, int length, int pitch, int stride, Where where) {
    uint16_t begin[kTile];
    list_.clear();
    for (int r = 0; r < count; ++r) {
      const int before = list_.size() * kPerBlock<W>;
      begin[r] = uint16_t(before + list<W>(where(r), length));
    }
    list_.compute(blocks_, word_, kTag<W>);
    for (int r = 0; r < count; ++r) {
      const W* from = reinterpret_cast<const W*>(blocks_) + begin[r];
      for (int i = 0; i < length; ++i) to[r * pitch + i * stride] = from[i];
    }
  }

  const Work& work_;
  const Tile* tile_;
  const uint16_t* chosen_;
  int count_, first_word_, word_, rare_;
  const uint32_t* plane_[kSlots];
  BlockList list_;
  alignas(64) uint32_t blocks_[4 * kTile + kSlack];
  alignas(64) uint32_t buffer_[kSlots][kTile + kSlack];
};

// The columns of kLanes elements, as samplers see them.
struct Column {
  Planes& planes;
  int at;

  TR_INLINE Lanes<uint32_t> word(int j) { return load(planes.words(j) + at); }
  TR_INLINE Lanes<uint32_t> rare(int j) { return load(planes.rare(j) + at); }
  TR_INLINE Lanes<uint32_t> halfword() { return load_halfwords(planes.halfwords() + at); }
};

}  // namespace torchrand::TR_TARGET
