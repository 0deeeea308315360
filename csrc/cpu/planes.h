// A tile's share of the stream. Plane j holds word j of every element's column, in the tile's
// order, and is computed when a kernel first asks for it.
#pragma once

#include "cpu/blocks.h"
#include "cpu/runs.h"
#include "cpu/transfer.h"

namespace torchrand::TR_TARGET {

// Blocks are written as words and may be read as halfwords.
typedef uint16_t __attribute__((may_alias)) Halfword;

class Planes {
 public:
  Upcoming upcoming;

  explicit Planes(const Work& work) : work_(work) {}

  // Serves the tile's first attempt. Tiles that share a mask keep the planes that they share.
  void start(const Tile& tile) {
    const Source source{work_.key.seed,     work_.key.offset,  tile.at[kKey],
                        tile.at[kPosition], tile.columns.size, tile.rows.size};
    if (first_word_ != 0 || !(source == source_)) forget();
    tile_ = &tile, chosen_ = nullptr, count_ = tile.size(), first_word_ = 0, source_ = source;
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

  // Calls use(at, plane) for each pack of lanes, where the plane is the first of words, or that of
  // halfwords. For a kernel that has inputs, it computes the plane only a batch ahead if it can, so
  // that Philox overlaps with the waits for memory.
  template <class W, bool HasInputs = true>
  TR_INLINE void in_step(auto use) {
    constexpr int kSlot = sizeof(W) == 2 ? kHalfwords : 0, kAtOnce = kBatch * kPerBlock<W>;
    const int count = count_;
    if constexpr (kInStep && HasInputs) {
      if (!plane_[kSlot] && count % kAtOnce == 0 && has_whole_blocks<W>()) {
        uint32_t* const buffer = buffer_[kSlot];
        plane_[kSlot] = buffer;
        const Place first = place(0, 0);
        const BlockRun run{first.seed, first.position / kPerBlock<W>, count / int(kPerBlock<W>)};
        if (!upcoming.is_copied) upcoming.clear();  // this loop's own accesses are as early
        const auto after = [&, ask = upcoming.spread_over(run.size)] TR_LAMBDA(int blocks) {
          ask(blocks);
          TR_UNROLL
          for (int i = -kAtOnce; i < 0; i += kLanes)
            use(blocks * int(kPerBlock<W>) + i, reinterpret_cast<const W*>(buffer));
        };
        if (tile_->rows.size == 1 && run.has_one_high_word())
          return run.compute(buffer, 0, kTag<W>, after);
        list_rows<W>();
        return list_.compute<true>(buffer, 0, kTag<W>, after);
      }
    }
    if (!plane_[kSlot]) compute(kSlot, 0);
    const W* const plane = reinterpret_cast<const W*>(plane_[kSlot]);
    for (int at = 0; at < count; at += kLanes) use(at, plane);
  }

 private:
  static constexpr int kHalfwords = kCommonWords, kRare = kHalfwords + 1, kSlots = kRare + 1;
  static constexpr int kSlack = 4 * kBatch + 64;
  // With narrower registers, Philox and a kernel together are slower than one after the
  // other.
  static constexpr bool kInStep = sizeof(Group) == 64;

  struct Source {
    uint64_t seed, offset;
    int64_t key, position, columns, rows;
    bool operator==(const Source&) const = default;
  };

  void forget() {
    for (auto& plane : plane_) plane = nullptr;
    listed_ = 0;
  }

  TR_INLINE Place place(int64_t row, int64_t column) const {
    return place_at(work_, tile_->offset(kKey, row, column), tile_->offset(kPosition, row, column));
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
      pick(plane, [&](auto add) { walk_chosen(add); });
    } else if (rows == 1 && runs_along(across)) {
      plane = run<W>(buffer, columns);
    } else if (has_whole_blocks<W>()) {
      list_rows<W>();
      compute_list<true>(buffer, kTag<W>);
    } else if (runs_along(across)) {
      const W* blocks = blocks_from<W>(columns, down, rows);
      copy_runs(plane, blocks, begin_, rows, columns);
    } else if (runs_along(down)) {
      const W* blocks = blocks_from<W>(rows, across, columns);
      transpose_runs(plane, width, blocks, begin_, columns, rows);
    } else {
      pick(plane, [&](auto add) {
        for (int row = 0; row < rows; ++row) walk(row, across, columns, add);
      });
      for (int row = rows - 1; columns < width && row > 0; --row) plane[row * width] = plane[row];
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

  // Visits `count` places along an axis, from the first of a row.
  TR_INLINE void walk(int row, const Axis axis, int count, auto visit) const {
    Place at = place(row, 0);
    if (axis.stride[kKey] == 0) {
      for (int i = 0; i < count; ++i, at.position += axis.stride[kPosition]) visit(at);
      return;
    }
    // Each key has a stream of its own, in which the position stays.
    const auto* key = static_cast<const uint64_t*>(work_.data[kKey]) + tile_->at[kKey] +
                      row * tile_->rows.stride[kKey];
    const int64_t gap = work_.key_gap, step = axis.stride[kKey];
    const uint64_t position = at.position - key[gap];
#pragma GCC unroll 4
    for (int i = 0; i < count; ++i) visit(Place{key[i * step], key[i * step + gap] + position});
  }

  TR_INLINE void walk_chosen(auto visit) const {
    const int width = int(tile_->columns.size), count = count_;
    if (tile_->rows.size == 1 && runs_along(tile_->columns)) {
      const Place first = place(0, 0);
      for (int i = 0; i < count; ++i) visit(Place{first.seed, first.position + chosen_[i]});
    } else {
      for (int i = 0; i < count; ++i) visit(place(chosen_[i] / width, chosen_[i] % width));
    }
  }

  // Lists a run of `length` from each of `count` places along an axis, and where each will begin.
  template <class W>
  TR_INLINE void list(int length, const Axis axis, int count) {
    constexpr unsigned kPer = kPerBlock<W>;
    const Place first = place(0, 0);
    const uint64_t step = axis.stride[kPosition];
    int size = 0, runs = 0;
    if (axis.stride[kKey] == 0 && length <= int(kPer) && (first.position | step) % kPer == 0) {
      for (; size < count; ++size) {  // each run is one block, and this loop is vectorised
        begin_[size] = uint16_t(size * kPer);
        list_.put(size, first.seed, (first.position + size * step) / kPer);
      }
    } else {
      walk(0, axis, count, [&] TR_LAMBDA(Place from) {
        const int skipped = int(from.position % kPer),
                  blocks = (skipped + length + kPer - 1) / kPer;
        begin_[runs++] = uint16_t(size * kPer + skipped);
        list_.put(size, from.seed, from.position / kPer, blocks, UINT64_MAX / kPer);
        size += blocks;
      });
    }
    list_.close(size);
    listed_ = sizeof(W);
  }

  // Whether the rows are runs of whole blocks in one stream, which then lie as the plane does.
  template <class W>
  bool has_whole_blocks() const {
    const Axis &across = tile_->columns, &down = tile_->rows;
    const bool has_rows = down.size > 1;
    const uint64_t cuts = place(0, 0).position | across.size | has_rows * down.stride[kPosition];
    const bool are_apart = !has_rows || (down.stride[kKey] == 0 && down.stride[kPosition] != 0);
    return runs_along(across) && cuts % kPerBlock<W> == 0 && are_apart;
  }

  template <class W>
  __attribute__((noinline)) void list_rows() {
    if (listed_ == sizeof(W)) return;
    list<W>(int(tile_->columns.size), tile_->rows, int(tile_->rows.size));
  }

  template <bool OneSeed>
  __attribute__((noinline)) void compute_list(uint32_t* to, Tag tag) {
    list_.compute<OneSeed>(to, word_, tag, upcoming.spread_over(list_.size()));
  }

  __attribute__((noinline)) void compute_run(uint32_t* to, BlockRun run, Tag tag) {
    run.compute(to, word_, tag, upcoming.spread_over(run.size));
  }

  // Computes those runs. One list serves all of an attempt's planes of W.
  template <class W>
  TR_INLINE const W* blocks_from(int length, const Axis axis, int count) {
    if (listed_ != sizeof(W)) list<W>(length, axis, count);
    if (has_several_keys()) {
      compute_list<false>(blocks_, kTag<W>);
    } else {
      compute_list<true>(blocks_, kTag<W>);
    }
    return reinterpret_cast<const W*>(blocks_);
  }

  // Computes the one W at each place that `places` visits.
  template <class W>
  TR_INLINE void pick(W* plane, auto places) {
    if (listed_ != sizeof(W)) {
      int size = 0;
      places([&] TR_LAMBDA(Place at) { list_.put(size++, at.seed, at.position); });
      list_.close(size);
      listed_ = sizeof(W);
    }
    if (has_several_keys()) list_.pick<false>(plane, word_, kTag<W>);
    else list_.pick<true>(plane, word_, kTag<W>);
  }

  bool has_several_keys() const { return tile_->rows.stride[kKey] || tile_->columns.stride[kKey]; }

  // One run of consecutive positions, from the tile's first.
  template <class W>
  W* run(uint32_t* buffer, int length) {
    const Place from = place(0, 0);
    const int skipped = int(from.position % kPerBlock<W>);
    const int blocks = (skipped + length + kPerBlock<W> - 1) / kPerBlock<W>;
    if (const BlockRun run{from.seed, from.position / kPerBlock<W>, blocks};
        run.has_one_high_word()) {
      compute_run(buffer, run, kTag<W>);
    } else {
      list<W>(length, tile_->rows, 1);
      compute_list<true>(buffer, kTag<W>);
    }
    return reinterpret_cast<W*>(buffer) + skipped;
  }

  const Work& work_;
  const Tile* tile_;
  const uint16_t* chosen_;
  Source source_{};
  int count_, first_word_ = 0, word_, rare_;
  const uint32_t* plane_[kSlots];
  BlockList list_;
  unsigned listed_;  // the size of the W for which the list was made, or 0
  uint16_t begin_[kTile];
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
