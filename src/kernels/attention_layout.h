#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/types.h"

namespace samestep {

// Keys and values are stored in tiles of this many slots. Slot s lies in tile s / kTileSlots.
constexpr int64_t kTileSlots = 32;

// The first `count` slots of a tile. Any tile of a context may be partly filled, which is what lets
// samples share a prompt of any length without copying its last tile. None is empty.
struct KeyTile {
  int64_t index = 0;
  int64_t count = 0;
};

// A context under a sliding window may begin with a tile of this index, which stands for any number
// of keys that are no longer stored.
constexpr int64_t kDroppedTile = -1;

// The first of a context's keys that its last query sees. A window of 0 has no limit.
constexpr int64_t first_visible(int64_t keys, int64_t window) {
  return window > 0 ? std::max<int64_t>(keys - window, 0) : 0;
}

// Kernels take keys in whole blocks, so from this one on none may be dropped.
constexpr int64_t kLargestKeyBlock = 64;
constexpr int64_t first_read(int64_t keys, int64_t window) {
  return first_visible(keys, window) / kLargestKeyBlock * kLargestKeyBlock;
}

// Appends the tiles that hold `slots` slots, from the start of tile `first` onwards.
void append_tiles(std::vector<KeyTile>& context, int64_t first, int64_t slots);

// The filled slots of these tiles, in order. Dropped keys have none.
std::vector<int64_t> slots_in(std::span<const KeyTile> tiles);

// Consecutive rows of a batch that hold consecutive positions of one sequence.
struct Segment {
  int64_t row = 0;
  int64_t rows = 0;
  int64_t position = 0;
  // The segment's whole context, its own rows included, as a range of AttentionLayout::tiles.
  int64_t first_tile = 0;
  int64_t end_tile = 0;
  // Rows before this one may attend to the segment: its own, then those of its continuations.
  int64_t readers_end = 0;
};

// Where each row of a packed batch puts its key and value, and where it finds its context.
struct AttentionLayout {
  std::vector<Segment> segments;
  std::vector<KeyTile> tiles;
  std::vector<int64_t> slots;  // One for each row.

  std::span<const KeyTile> context_of(const Segment& segment) const;
  std::vector<int64_t> positions() const;  // Of each row.

  // With a KV cache: adds rows that occupy the last slots of `context`.
  void add_segment(int64_t rows, std::span<const KeyTile> context);

  // Without a cache, as in training, the batch gets tiles of its own. A continuation attends to the
  // prompt that was added last.
  void add_prompt(int64_t rows);
  void add_continuation(int64_t rows);
  int64_t tiles_written() const { return slots.empty() ? 0 : slots.back() / kTileSlots + 1; }
};

// A row of the fused projection holds all queries, then all keys, then all values.
struct AttentionShape {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  float scale = 1;
  int64_t window = 0;            // If not 0, a query sees only so many keys, its own included.
  bool values_are_keys = false;  // A row's values repeat its keys, and a store keeps them once.

  constexpr int64_t group() const { return heads / kv_heads; }
  constexpr int64_t query_width() const { return heads * head_dim; }
  constexpr int64_t kv_width() const { return kv_heads * head_dim; }
  constexpr int64_t width() const { return query_width() + 2 * kv_width(); }
  constexpr int64_t stored_width() const { return (values_are_keys ? 1 : 2) * kv_width(); }
};

}  // namespace samestep
