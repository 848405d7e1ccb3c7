#pragma once

#include <algorithm>
#include <array>

#include "kernels/cpu/isa/panels.h"

// The left and right operands of a blocked product that runs on FMAs.
namespace samestep::cpu::SAMESTEP_ISA {

using Square = std::array<float, kPanel * kPanel>;

// Activations [rows, depth] on the left.
struct Rows {
  using Unit = VectorUnit<RowMajor>;
  const float* data;
  int64_t stride;
  WeightFormat format = WeightFormat::kFloat32;  // The weight's, which says how they are rounded.
  const int64_t* gather = nullptr;               // If set, which row of the data each row is.

  void pack(Range rows, int64_t /*tile_rows*/, Range segment, float* to) const {
    for (int64_t row = 0; row < rows.size; ++row) {
      prefetch_later_row(rows, row, segment);
      copy_rounded(source(rows.begin + row) + segment.begin, segment.size, to + row * kSegment);
    }
  }

  const float* source(int64_t row) const {
    return data + (gather != nullptr ? gather[row] : row) * stride;
  }

  SAMESTEP_INLINE void prefetch_later_row(Range rows, int64_t row, Range segment) const {
    if (row + kRowsAhead < rows.size)
      prefetch(source(rows.begin + row + kRowsAhead) + segment.begin, segment.size);
  }

  void copy_rounded(const float* from, int64_t size, float* to) const {
    if (!is_quantised(format)) {
      return copy_padded(from, size, precision_of(format), to, round_up(size, kLanes));
    }
    const int64_t block = scale_block(format).inputs;
    for (int64_t at = 0; at < size; at += block) {
      copy_quantised(from + at, std::min(block, size - at), format, to + at);
    }
  }
};

// Activations [depth, rows] on the left.
struct TransposedRows {
  using Unit = VectorUnit<ColumnMajor<1>>;
  const float* data;
  int64_t stride;

  void pack(Range rows, int64_t tile_rows, Range segment, float* to) const {
    for (int64_t k = 0; k < segment.size; ++k) {
      const float* from = data + (segment.begin + k) * stride + rows.begin;
      prefetch(from + kRowsAhead * stride, rows.size);
      for (int64_t tile = 0, row = 0; row < rows.size; ++tile, row += tile_rows) {
        copy_padded(from + row, rows.size - row, Precision::kFloat32,
                    to + Unit::tile_offset(tile, tile_rows) + k * Unit::kDepthStride,
                    Unit::kDepthStride);
      }
    }
  }
};

// A packed weight on the right, summed over its inputs.
template <class Stored>
struct Weight {
  static constexpr int64_t kChain = kSegment;
  Panels<Stored> panels;

  // Activations in the form that it multiplies.
  static Rows left(const Rows& rows) { return rows; }

  Weight matrix(int64_t index, const PackedMatrix& shape) const {
    return {panels.matrix(index, shape)};
  }

  template <class Body>
  void with_block(int64_t panel, Range segment, int64_t tiles, float* scratch,
                  const Body& body) const {
    // Widening in registers costs every tile a little; widening once costs a pass over the block.
    if constexpr (sizeof(Stored) < sizeof(float)) {
      if (tiles > (sizeof(Stored) == 1 ? 1 : 3)) {
        panels.widen(panel, segment, scratch);
        return body(scratch);
      }
    }
    body(panels.at(panel, segment.begin));
  }

  Lookahead lookahead(int64_t panel, int64_t begin, int64_t tile, int64_t tiles) const {
    return panels.share_of_block(panel, {begin, kSegment}, tile, tiles);
  }
};

// The same for an 8-bit weight. A chain runs over the codes of one block, and is then scaled.
template <class Scale>
struct QuantisedWeight {
  static constexpr int64_t kChain = kBlockOf<Scale>.inputs;
  static_assert(kSegment % kChain == 0);
  Panels<E4m3> codes;
  Panels<Scale> scales;

  static QuantisedWeight of(const PackedMatrix& weight) {
    return {panels_of<E4m3>(weight),
            {static_cast<Scale*>(weight.scales), ceil_div(weight.inputs, kChain)}};
  }

  static Rows left(const Rows& rows) { return rows; }

  QuantisedWeight matrix(int64_t index, const PackedMatrix& shape) const {
    return {codes.matrix(index, shape), scales.matrix(index, shape)};
  }

  template <class Body>
  void with_block(int64_t panel, Range segment, int64_t tiles, float* scratch,
                  const Body& body) const {
    alignas(64) std::array<float, kSegment / kChain * kPanel> factors;
    read_scales(panel, segment, factors.data());
    Weight<E4m3>{codes}.with_block(panel, segment, tiles, scratch,
                                   [&](const auto* block) { body(block, factors.data()); });
  }

  void read_scales(int64_t panel, Range segment, float* factors) const {
    const Scale* stored = scales.at(panel, segment.begin / kChain);
    const int64_t count = ceil_div(segment.size, kChain) * kPanel;
    for (int64_t i = 0; i < count; ++i) factors[i] = unit_scale(stored[i]);
  }

  Lookahead lookahead(int64_t panel, int64_t begin, int64_t tile, int64_t tiles) const {
    return Weight<E4m3>{codes}.lookahead(panel, begin, tile, tiles);
  }
};

// A packed weight on the right, summed over its outputs. Backward needs no second copy.
template <class Stored>
struct TransposedWeight {
  static constexpr int64_t kChain = kSegment;
  Panels<Stored> panels;

  static Rows left(const Rows& rows) { return rows; }

  TransposedWeight matrix(int64_t index, const PackedMatrix& shape) const {
    return {panels.matrix(index, shape)};
  }

  template <class Body>
  void with_block(int64_t panel, Range segment, int64_t /*tiles*/, float* scratch,
                  const Body& body) const {
    const Range inputs{panel * kPanel, std::min(kPanel, panels.inputs - panel * kPanel)};
    alignas(64) Square square;
    if (inputs.size < kPanel) square.fill(0);
    for (int64_t k = 0; k < segment.size; k += kPanel) {
      panels.widen((segment.begin + k) / kPanel, inputs, square.data());
      transpose(square.data(), kPanel, kPanel, scratch + k * kPanel, kPanel);
    }
    body(scratch);
  }

  Lookahead lookahead(int64_t panel, int64_t begin, int64_t tile, int64_t /*tiles*/) const {
    return panels.square_of_block(panel, {begin, kSegment}, tile);
  }
};

// Activations [depth, columns] on the right.
struct Columns {
  static constexpr int64_t kChain = kSegment;
  const float* data;
  int64_t columns;
  Precision precision;
  const int64_t* gather = nullptr;  // As in Rows.

  static TransposedRows left(const TransposedRows& rows) { return rows; }

  const float* source(int64_t row) const {
    return data + (gather != nullptr ? gather[row] : row) * columns;
  }

  Columns from_row(int64_t row) const {
    if (gather != nullptr) return {data, columns, precision, gather + row};
    return {data + row * columns, columns, precision};
  }

  template <class Body>
  void with_block(int64_t panel, Range segment, int64_t /*tiles*/, float* scratch,
                  const Body& body) const {
    for (int64_t k = 0; k < segment.size; ++k) {
      copy_padded(source(segment.begin + k) + panel * kPanel, columns - panel * kPanel, precision,
                  scratch + k * kPanel, kPanel);
    }
    body(scratch);
  }

  Lookahead lookahead(int64_t panel, int64_t begin, int64_t tile, int64_t /*tiles*/) const {
    if (gather != nullptr) return {reinterpret_cast<const char*>(data), 0};
    const float* first = data + begin * columns + panel * kPanel + tile % 2 * kLanes;
    return {reinterpret_cast<const char*>(first), columns * static_cast<int64_t>(sizeof(float))};
  }
};

// result = sums + bias + addend
struct Result {
  float* data;
  int64_t columns;
  const float* bias = nullptr;
  const float* addend = nullptr;
  int64_t stride = columns;

  SAMESTEP_INLINE void expect(int64_t row, Range panels) const {
    prefetch(data + row * stride + panels.begin * kPanel, panels.size * kPanel);
  }

  SAMESTEP_INLINE void operator()(int64_t row, int64_t column, PanelRow sums) const {
    const int64_t at = row * stride + column;
    const int64_t count = columns - column;
    if (bias != nullptr) sums = sums + load_row(bias + column, count);
    if (addend != nullptr) sums = sums + load_row(addend + at, count);
    store_row(sums, data + at, count);
  }
};

}  // namespace samestep::cpu::SAMESTEP_ISA
