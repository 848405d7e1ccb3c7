#pragma once

#include <algorithm>
#include <cstdint>

#include "core/interval.h"
#include "core/types.h"
#include "kernels/cpu/isa/fp8.h"
#include "kernels/cpu/isa/tile.h"

// The innermost level of a blocked product: a tile of rows by a panel, over a segment of the depth.
//
// A unit is the part of the processor that does this. It says how long a segment is, how the left
// matrix must be packed, and which sizes of task suit it.
namespace samestep::cpu::SAMESTEP_ISA {

using Range = Interval;

constexpr int64_t kSegment = 128;

// Addresses to prefetch, one for each input of a chain. A burst between chains would stall instead.
struct Lookahead {
  const char* at = nullptr;
  int64_t stride = 0;

  Lookahead from(int64_t input) const { return {at + input * stride, stride}; }

  SAMESTEP_INLINE void fetch(Range inputs) const {
    // Longer strides are those of a panel in a wider matrix.
    const int64_t step = stride <= 2 * kCacheLine ? kCacheLine : stride;
    for (int64_t offset = inputs.begin * stride; offset < inputs.end() * stride; offset += step)
      __builtin_prefetch(at + offset, 0, 2);
  }
};

// Where a chain's sums go.
struct ChainTarget {
  float* sums;
  const float* scales;      // [chains][kPanel], or null.
  const float* row_scales;  // The first row's for each chain, or null.
  bool first;

  ChainTarget of_chain(int64_t chain) const {
    return {sums, scales != nullptr ? scales + chain * kPanel : nullptr,
            row_scales != nullptr ? row_scales + chain : nullptr, first && chain == 0};
  }

  template <int64_t RowStride>
  SAMESTEP_INLINE void add(int64_t row, PanelRow sum) const {
    if (scales != nullptr) sum = sum * load_row(scales);
    if (row_scales != nullptr) sum = sum * Vec(row_scales[row * RowStride]);
    float* to = sums + row * kPanel;
    store_row(first ? sum : load_row(to) + sum, to);
  }
};

template <class Stored>
struct SegmentProduct {
  const float* left;
  const Stored* right;
  int64_t rows;
  int64_t depth;
  Lookahead ahead;
  ChainTarget target;
};

// The ways in which a segment of the left matrix is packed. Strides and offsets are in words.
struct RowMajor {
  static constexpr int64_t kDepth = kSegment;
  static constexpr int64_t kInputs = 1;  // In a word.
  static constexpr int64_t kRowStride = kDepth;
  static constexpr int64_t kDepthStride = 1;

  static int64_t tile_offset(int64_t tile, int64_t tile_rows) {
    return tile * tile_rows * kRowStride;
  }
};

template <int64_t Inputs>
struct ColumnMajor {
  static constexpr int64_t kDepth = kSegment;
  static constexpr int64_t kInputs = Inputs;
  static constexpr int64_t kRowStride = 1;
  static constexpr int64_t kDepthStride = round_up(kTileRows, kLanes);

  // One step of padding keeps the tiles, which are packed side by side, out of one cache set.
  static int64_t tile_offset(int64_t tile, int64_t /*tile_rows*/) {
    return tile * (kDepth / kInputs + 1) * kDepthStride;
  }
};

// A row ends in a cache line for its scales, which also spreads the rows over the cache's sets.
template <int64_t Depth>
struct PairedRowMajor {
  static constexpr int64_t kDepth = Depth;
  static constexpr int64_t kInputs = 2;
  static constexpr int64_t kRowStride = kDepth / 2 + kLanes;
  static constexpr int64_t kDepthStride = 1;

  static int64_t tile_offset(int64_t tile, int64_t tile_rows) {
    return tile * tile_rows * kRowStride;
  }
};

// A panel's row for one word of the left matrix.
template <int64_t Inputs, class Stored>
SAMESTEP_INLINE auto load_step(const Stored* block, int64_t step) {
  if constexpr (Inputs == kInputsPerWord<Stored>) {
    return load_row(block + step * kPanel);
  } else {
    const Stored* rows = block + 2 * step * kPanel;
    return exact_pairs(load_row(rows), load_row(rows + kPanel));
  }
}

template <int64_t Rows, class Layout, class Stored>
[[gnu::noinline]] void add_chain(const float* left, const Stored* right, int64_t depth,
                                 Lookahead ahead, const ChainTarget& destination) {
  constexpr int64_t kInputs = Layout::kInputs;
  const float* next_left = left + Layout::tile_offset(1, Rows);
  prefetch(destination.sums, Rows * kPanel);
  Tile<Rows> tile;
  const int64_t steps = ceil_div(depth, kInputs);
#pragma GCC unroll 2
  for (int64_t k = 0; k < steps; ++k) {
    for (int64_t i = 0; i < kInputs; ++i) {
      __builtin_prefetch(ahead.at + (k * kInputs + i) * ahead.stride, 0, 2);
    }
    __builtin_prefetch(next_left + k * (Layout::tile_offset(1, Rows) * kInputs / Layout::kDepth));
    tile.add_product(left + k * Layout::kDepthStride, Layout::kRowStride,
                     load_step<kInputs>(right, k));
  }
  const ChainTarget target = destination;  // Which the stores could otherwise be changing.
  tile.for_rows(
      [&](int64_t row, const PanelRow& sum) { target.add<Layout::kRowStride>(row, sum); });
}

// Chains of FMAs, or of the dot instruction where the layout has pairs. Each chain begins at zero.
// A task's sums and its part of the left matrix stay in L2, a block of the right one in L1.
template <class Layout>
struct VectorUnit : Layout {
  static constexpr int64_t kRows = kTileRows;
  static constexpr int64_t kTaskRows = 288;
  static constexpr int64_t kTaskPanels = 256 / kPanel;

  static int64_t tile_rows(int64_t rows) { return ceil_div(rows, ceil_div(rows, kRows)); }
  static int64_t padded_rows(int64_t rows) { return rows; }

  template <int64_t Chain, class Stored>
  SAMESTEP_INLINE void add(const SegmentProduct<Stored>& segment) const {
    with_tile_rows(segment.rows, [&](auto rows) {
      for (int64_t k = 0; k < segment.depth; k += Chain) {
        add_chain<decltype(rows)::value, Layout>(
            segment.left + k / Layout::kInputs * Layout::kDepthStride,
            segment.right + k / kInputsPerWord<Stored> * kPanel, std::min(Chain, segment.depth - k),
            segment.ahead.from(k), segment.target.of_chain(k / Chain));
      }
    });
  }
};

}  // namespace samestep::cpu::SAMESTEP_ISA
