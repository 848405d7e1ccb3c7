#pragma once

#include <algorithm>
#include <cstdint>

#include "core/types.h"
#include "kernels/cpu/isa/fp8.h"
#include "kernels/cpu/isa/tile.h"
#include "kernels/cpu/threads.h"

// Cache blocking and threading for left[rows, depth] times right[depth, columns].
//
// The depth is cut into segments of kSegment, or into the shorter blocks of a quantised weight.
// Each is one FMA chain, and they are scaled and added in ascending order. Nothing else here
// touches rounding, so every other size is free to be tuned.
//
//   Left:   kRowStride, kDepthStride  the layout that pack writes
//           pack(rows, tile_rows, segment, to), tile_offset(tile, tile_rows)
//   Right:  kChain                    the length of a chain
//           with_block(panel, segment, tiles, scratch, body)  gives body a [depth][kPanel] block,
//                                                             and null or [chains][kPanel] scales
//           lookahead(panel, depth_begin, tile, tiles)        what to prefetch of that block
//   Output: (row, column, sums), and optionally expect(row, panels) to prefetch their places
namespace samestep::cpu::SAMESTEP_ISA {

constexpr int64_t kSegment = 128;
// A task's sums and its part of the left matrix stay in L2, a block of the right one in L1.
constexpr int64_t kTaskRows = 288;
constexpr int64_t kTaskPanels = 256 / kPanel;
constexpr int64_t kLeftFloats = kTaskRows * kSegment;
constexpr int64_t kPaddedTileRows = round_up(kTileRows, kLanes);
// Packing and storing touch a short run of each row, which the hardware does not foresee.
constexpr int64_t kRowsAhead = 4;

struct Range {
  int64_t begin;
  int64_t size;

  int64_t end() const { return begin + size; }
};

// Addresses to prefetch, one for each input of a chain. A burst between chains would stall instead.
struct Lookahead {
  const char* at;
  int64_t stride;
};

struct ProductShape {
  int64_t rows;
  int64_t columns;
  int64_t depth;
};

// How a task walks its rectangle.
struct Traversal {
  int64_t pass_depth = 0;  // The inputs that are packed at once. 0 takes what fits in L2.
  int64_t lead = 1;        // How many blocks of the right matrix the prefetch is ahead.
};

// Where a chain's sums go.
struct ChainTarget {
  float* sums;
  const float* scales;  // One for each column, or null.
  bool first;
};

template <int64_t Rows, class Left, class Stored>
[[gnu::noinline]] void add_chain(const float* left, const Stored* right, int64_t depth,
                                 Lookahead ahead, const ChainTarget& target) {
  float* const sums = target.sums;
  const float* next_left = left + Left::tile_offset(1, Rows);
  prefetch(sums, Rows * kPanel);
  Tile<Rows> tile;
  constexpr int64_t kSteps = kSegment / kInputsPerWord<Stored>;
  const int64_t steps = ceil_div(depth, kInputsPerWord<Stored>);
#pragma GCC unroll 2
  for (int64_t k = 0; k < steps; ++k) {
    for (int64_t i = 0; i < kInputsPerWord<Stored>; ++i) {
      __builtin_prefetch(ahead.at + (k * kInputsPerWord<Stored> + i) * ahead.stride, 0, 2);
    }
    __builtin_prefetch(next_left + k * (Left::tile_offset(1, Rows) / kSteps));
    tile.add_product(left + k * Left::kDepthStride, Left::kRowStride, load_row(right + k * kPanel));
  }
  if (target.scales != nullptr) {
    const PanelRow scales = load_row(target.scales);
    tile.for_rows([&](int64_t, PanelRow& sum) { sum = sum * scales; });
  }
  const bool first = target.first;
  tile.for_rows([&](int64_t row, const PanelRow& sum) {
    float* to = sums + row * kPanel;
    store_row(first ? sum : load_row(to) + sum, to);
  });
}

// One thread's rectangle of the result.
template <class Left, class Right>
class ProductTask {
 public:
  ProductTask(const Left& left, const Right& right, Range rows, Range panels, int64_t depth,
              Traversal traversal = {})
      : left_(left),
        right_(right),
        rows_(rows),
        panels_(panels),
        depth_(depth),
        tiles_(ceil_div(rows.size, kTileRows)),
        tile_rows_(ceil_div(rows.size, tiles_)),
        segment_floats_(Left::tile_offset(tiles_, tile_rows_)),
        pass_depth_(choose_pass_depth(traversal.pass_depth)),
        lead_(traversal.lead),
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
      if constexpr (requires { output.expect(row, panels_); }) {
        if (row + kRowsAhead < rows_.size) output.expect(rows_.begin + row + kRowsAhead, panels_);
      }
      for (int64_t panel = panels_.begin; panel < panels_.end(); ++panel) {
        output(rows_.begin + row, panel * kPanel, load_row(sums_of(panel, row)));
      }
    }
  }

 private:
  struct Place {
    int64_t panel;
    int64_t begin;
  };

  // With few rows a pass spans the whole depth, and the weights stream in storage order.
  int64_t choose_pass_depth(int64_t wanted) const {
    if (wanted == 0) wanted = std::max<int64_t>(1, kLeftFloats / segment_floats_) * kSegment;
    return round_up(std::min(wanted, depth_), kSegment);
  }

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
                          [&](const auto* block, const float* scales = nullptr) {
                            add_block(pass, {panel, begin}, block, scales);
                          });
      }
    }
  }

  // Past the task's last block come the next panels, which are likely to be the next task's.
  Place block_after(Range pass, Place place) const {
    for (int64_t step = 0; step < lead_; ++step) {
      place.begin += kSegment;
      if (place.begin < pass.end()) continue;
      if (++place.panel == panels_.end() && pass.end() < depth_) {
        pass = {pass.end(), std::min(pass_depth_, depth_ - pass.end())};
        place.panel = panels_.begin;
      }
      place.begin = pass.begin;
    }
    return place;
  }

  template <class Stored>
  void add_block(Range pass, Place place, const Stored* block, const float* scales) {
    const Place next = block_after(pass, place);
    const int64_t depth = segment_at(place.begin).size;
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      const int64_t row = tile * tile_rows_;
      const float* left = left_of(pass, place.begin) + Left::tile_offset(tile, tile_rows_);
      const Lookahead ahead = right_.lookahead(next.panel, next.begin, tile, tiles_);
      with_tile_rows(std::min(tile_rows_, rows_.size - row), [&](auto rows) {
        for (int64_t k = 0; k < depth; k += Right::kChain) {
          add_chain<decltype(rows)::value, Left>(
              left + k * Left::kDepthStride, block + k * kPanel, std::min(Right::kChain, depth - k),
              {ahead.at + k * ahead.stride, ahead.stride},
              {sums_of(place.panel, row),
               scales != nullptr ? scales + k / Right::kChain * kPanel : nullptr,
               place.begin + k == 0});
        }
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
  int64_t lead_;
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
  // Fewer rows leave room for the sums of more panels, which share the packed rows.
  int64_t column_parts =
      ceil_div(panels, kTaskPanels * kTaskRows / ceil_div(shape.rows, row_parts));
  const auto balanced = [&](int64_t tasks) { return tasks % threads == 0 || tasks > 16 * threads; };
  while (column_parts < panels && !balanced(row_parts * column_parts)) ++column_parts;

  run_tasks(row_parts * column_parts, [&](int64_t task) {
    ProductTask(left, right, even_part(shape.rows, kTileRows, task % row_parts, row_parts),
                even_part(panels, 1, task / row_parts, column_parts), shape.depth)
        .run(output);
  });
}

}  // namespace samestep::cpu::SAMESTEP_ISA
