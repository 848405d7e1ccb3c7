#pragma once

#include <algorithm>
#include <cstdint>

#include "core/types.h"
#include "kernels/cpu/isa/tile.h"
#include "kernels/cpu/threads.h"

// Cache blocking and threading for left[rows, depth] times right[depth, columns].
//
// The depth is cut into segments of kSegment. Each is one FMA chain, and they are added in
// ascending order. Nothing else here touches rounding, so every other size is free to be tuned.
//
//   Left:   kRowStride, kDepthStride  the layout that pack writes
//           pack(rows, tile_rows, segment, to), tile_offset(tile, tile_rows)
//   Right:  with_block(panel, segment, tiles, scratch, body)  gives body a [depth][kPanel] block
//           lookahead(panel, depth_begin, tile, tiles)        what to prefetch of that block
//   Output: (row, column, sums)
namespace samestep::cpu::SAMESTEP_ISA {

constexpr int64_t kSegment = 128;
// A task's sums and its part of the left matrix stay in L2, a block of the right one in L1.
constexpr int64_t kTaskRows = 288;
constexpr int64_t kTaskPanels = 256 / kPanel;
constexpr int64_t kLeftFloats = kTaskRows * kSegment;
constexpr int64_t kPaddedTileRows = round_up(kTileRows, kLanes);

struct Range {
  int64_t begin;
  int64_t size;

  int64_t end() const { return begin + size; }
};

// Addresses to prefetch, one at each step of a chain. A burst between chains would stall instead.
struct Lookahead {
  const char* at;
  int64_t stride;
};

struct ProductShape {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

template <int64_t Rows, class Left, class Stored>
[[gnu::noinline]] void add_segment(const float* left, const Stored* right, int64_t depth,
                                   Lookahead ahead, bool first, float* sums) {
  constexpr int64_t kLineFloats = 16;
  const float* next_left = left + Left::tile_offset(1, Rows);
  for (int64_t at = 0; at < Rows * kPanel; at += kLineFloats) __builtin_prefetch(sums + at, 1);
  Tile<Rows> tile;
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    __builtin_prefetch(ahead.at + k * ahead.stride, 0, 2);
    __builtin_prefetch(next_left + k * (Left::tile_offset(1, Rows) / kSegment));
    tile.add_product(left + k * Left::kDepthStride, Left::kRowStride, load_row(right + k * kPanel));
  }
  tile.for_rows([&](int64_t row, const PanelRow& sum) {
    float* to = sums + row * kPanel;
    store_row(first ? sum : load_row(to) + sum, to);
  });
}

// One thread's rectangle of the result.
template <class Left, class Right>
class ProductTask {
 public:
  ProductTask(const Left& left, const Right& right, Range rows, Range panels, int64_t depth)
      : left_(left),
        right_(right),
        rows_(rows),
        panels_(panels),
        depth_(depth),
        tiles_(ceil_div(rows.size, kTileRows)),
        tile_rows_(ceil_div(rows.size, tiles_)),
        segment_floats_(Left::tile_offset(tiles_, tile_rows_)),
        // With few rows a pass spans the whole depth, and the weights stream in storage order.
        pass_depth_(std::max<int64_t>(1, kLeftFloats / segment_floats_) * kSegment),
        block_(thread_scratch((kSegment + panels.size * rows.size) * kPanel +
                              pass_depth_ / kSegment * segment_floats_)),
        sums_(block_ + kSegment * kPanel),
        packed_left_(sums_ + panels.size * rows.size * kPanel) {}

  template <class Output>
  void run(const Output& output) {
    for (int64_t begin = 0; begin < depth_; begin += pass_depth_) {
      add_pass({begin, std::min(pass_depth_, depth_ - begin)});
    }
    for (int64_t row = 0; row < rows_.size; ++row) {
      for (int64_t panel = panels_.begin; panel < panels_.end(); ++panel) {
        output(rows_.begin + row, panel * kPanel, load_row(sums_of(panel, row)));
      }
    }
  }

 private:
  float* sums_of(int64_t panel, int64_t row) const {
    return sums_ + ((panel - panels_.begin) * rows_.size + row) * kPanel;
  }
  Range segment_at(int64_t begin) const { return {begin, std::min(kSegment, depth_ - begin)}; }
  float* left_of(Range pass, int64_t begin) const {
    return packed_left_ + (begin - pass.begin) / kSegment * segment_floats_;
  }

  void add_pass(Range pass) {
    for (int64_t begin = pass.begin; begin < pass.end(); begin += kSegment) {
      left_.pack(rows_, tile_rows_, segment_at(begin), left_of(pass, begin));
    }
    for (int64_t panel = panels_.begin; panel < panels_.end(); ++panel) {
      for (int64_t begin = pass.begin; begin < pass.end(); begin += kSegment) {
        right_.with_block(panel, segment_at(begin), tiles_, block_,
                          [&](const auto* block) { add_block(pass, panel, begin, block); });
      }
    }
  }

  template <class Stored>
  void add_block(Range pass, int64_t panel, int64_t begin, const Stored* block) {
    int64_t next_panel = panel;
    int64_t next_begin = begin + kSegment;
    if (next_begin >= pass.end()) {
      const bool next_pass = panel + 1 == panels_.end() && pass.end() < depth_;
      next_panel = next_pass ? panels_.begin : panel + 1;
      next_begin = next_pass ? pass.end() : pass.begin;
    }
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const int64_t row = tile * tile_rows_;
      const float* left = left_of(pass, begin) + Left::tile_offset(tile, tile_rows_);
      const Lookahead ahead = right_.lookahead(next_panel, next_begin, tile, tiles_);
      with_tile_rows(std::min(tile_rows_, rows_.size - row), [&](auto rows) {
        add_segment<decltype(rows)::value, Left>(left, block, segment_at(begin).size, ahead,
                                                 begin == 0, sums_of(panel, row));
      });
    }
  }

  const Left& left_;
  const Right& right_;
  Range rows_;
  Range panels_;
  int64_t depth_;
  int64_t tiles_;
  int64_t tile_rows_;
  int64_t segment_floats_;
  int64_t pass_depth_;
  float* block_;
  float* sums_;
  float* packed_left_;
};

// The part-th of `parts` nearly equal pieces of [0, size), cut at multiples of `unit`.
inline Range even_part(int64_t size, int64_t unit, int64_t part, int64_t parts) {
  const int64_t units = ceil_div(size, unit);
  const int64_t begin = units * part / parts * unit;
  return {begin, std::min(size, units * (part + 1) / parts * unit) - begin};
}

template <class Left, class Right, class Output>
void multiply(ProductShape shape, const Left& left, const Right& right, const Output& output) {
  if (shape.rows == 0 || shape.depth == 0) return;
  const int64_t panels = ceil_div(shape.columns, kPanel);
  const int64_t threads = thread_count();
  const int64_t row_parts = ceil_div(shape.rows, kTaskRows);
  int64_t column_parts = ceil_div(panels, kTaskPanels);
  const auto balanced = [&](int64_t tasks) { return tasks % threads == 0 || tasks > 16 * threads; };
  while (column_parts < panels && !balanced(row_parts * column_parts)) ++column_parts;

  run_tasks(row_parts * column_parts, [&](int64_t task) {
    ProductTask(left, right, even_part(shape.rows, kTileRows, task % row_parts, row_parts),
                even_part(panels, 1, task / row_parts, column_parts), shape.depth)
        .run(output);
  });
}

}  // namespace samestep::cpu::SAMESTEP_ISA
