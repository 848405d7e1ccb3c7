#include "kernels/attention_layout.h"

#include <algorithm>
#include <numeric>

namespace samestep {

void append_tiles(std::vector<KeyTile>& context, int64_t first, int64_t slots) {
  for (; slots > 0; slots -= kTileSlots) context.push_back({first++, std::min(slots, kTileSlots)});
}

std::vector<int64_t> slots_in(std::span<const KeyTile> tiles) {
  std::vector<int64_t> slots;
  for (const KeyTile& tile : tiles) {
    if (tile.index == kDroppedTile) continue;
    slots.resize(slots.size() + tile.count);
    std::iota(slots.end() - tile.count, slots.end(), tile.index * kTileSlots);
  }
  return slots;
}

std::span<const KeyTile> AttentionLayout::context_of(const Segment& segment) const {
  return std::span(tiles).subspan(segment.first_tile, segment.end_tile - segment.first_tile);
}

std::vector<int64_t> AttentionLayout::positions() const {
  std::vector<int64_t> all(slots.size());
  for (const Segment& segment : segments)
    std::iota(all.begin() + segment.row, all.begin() + segment.row + segment.rows,
              segment.position);
  return all;
}

void AttentionLayout::add_segment(int64_t rows, std::span<const KeyTile> context) {
  const int64_t row = std::ssize(slots);
  int64_t length = 0;
  for (const KeyTile& tile : context) length += tile.count;
  const int64_t first_tile = std::ssize(tiles);
  segments.push_back(
      {row, rows, length - rows, first_tile, first_tile + std::ssize(context), row + rows});
  tiles.insert(tiles.end(), context.begin(), context.end());

  int64_t earlier = length - rows;
  for (const KeyTile& tile : context) {
    for (int64_t i = earlier; i < tile.count; ++i) slots.push_back(tile.index * kTileSlots + i);
    earlier = std::max<int64_t>(earlier - tile.count, 0);
  }
}

void AttentionLayout::add_prompt(int64_t rows) {
  std::vector<KeyTile> context;
  append_tiles(context, tiles_written(), rows);
  add_segment(rows, context);
}

void AttentionLayout::add_continuation(int64_t rows) {
  if (rows == 0) return;
  Segment& prompt = *std::find_if(segments.rbegin(), segments.rend(),
                                  [](const Segment& segment) { return segment.position == 0; });
  prompt.readers_end += rows;
  std::vector<KeyTile> context(tiles.begin() + prompt.first_tile, tiles.begin() + prompt.end_tile);
  append_tiles(context, tiles_written(), rows);
  add_segment(rows, context);
}

}  // namespace samestep
