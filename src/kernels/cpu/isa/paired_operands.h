#pragma once

#include "kernels/cpu/isa/operands.h"
#ifdef SAMESTEP_AMX
#include "kernels/cpu/isa/amx.h"
#endif

// The operands of products that multiply BF16 pairs. Each wraps its FP32 form, rounds as it packs,
// and fills its depth with zeros up to a multiple of kPanel.
namespace samestep::cpu::SAMESTEP_ISA {

#ifdef SAMESTEP_AMX
using PairUnit = AmxUnit;
#else
using PairUnit = VectorUnit<PairedRowMajor<kSegment> >;
#endif
static_assert(kPanel % kPairStep == 0 && PairUnit::kDepth % kSegment == 0);

// Block FP8's scales are not powers of two, so BF16 holds its codes but not its real values.
template <bool AsCodes = false>
struct PairedRows {
  using Unit = PairUnit;
  Rows matrix;

  static const float* row_scales(const float* tile)
    requires AsCodes
  {
    return tile + Unit::kDepth / 2;
  }

  void pack(Range rows, int64_t /*tile_rows*/, Range segment, float* to) const {
    for (int64_t row = 0; row < rows.size; ++row, to += Unit::kRowStride) {
      matrix.prefetch_later_row(rows, row, segment);
      const float* from = matrix.source(rows.begin + row) + segment.begin;
      if (is_quantised(matrix.format)) {
        pack_quantised(from, segment.size, to);
      } else {
        round_row(from, segment.size, to);
      }
    }
  }

  void pack_quantised(const float* from, int64_t size, float* to) const {
    alignas(64) std::array<float, Unit::kDepth> values;
    if constexpr (AsCodes) {
      constexpr int64_t kBlock = scale_block(WeightFormat::kBlockFp8).inputs;
      for (int64_t at = 0; at < size; at += kBlock) {
        to[Unit::kDepth / 2 + at / kBlock] =
            copy_as_codes(from + at, std::min(kBlock, size - at), &values[at]);
      }
    } else {
      matrix.copy_rounded(from, size, values.data());
    }
    round_row(values.data(), size, to);
  }
};

#ifdef SAMESTEP_AMX
struct PairedTransposedRows {
  using Unit = PairUnit;
  TransposedRows matrix;

  void pack(Range rows, int64_t /*tile_rows*/, Range segment, float* to) const {
    const int64_t stride = matrix.stride;
    for (int64_t k = 0; k < segment.size; k += kPanel) {
      for (int64_t row = 0; row < rows.size; row += kLanes) {
        const float* from = matrix.data + (segment.begin + k) * stride + rows.begin + row;
        for (int64_t i = 0; i < kPanel; ++i) __builtin_prefetch(from + (kPanel + i) * stride, 0, 2);
        round_transposed(from, stride, segment.size - k, rows.size - row,
                         to + row * Unit::kRowStride + k / 2, Unit::kRowStride);
      }
    }
  }
};
#else
// The dot instruction broadcasts each word of the left matrix, so that need not be transposed.
struct PairedTransposedRows {
  using Unit = VectorUnit<ColumnMajor<2> >;
  static_assert(Unit::kDepthStride == kLanes);
  TransposedRows matrix;

  void pack(Range rows, int64_t tile_rows, Range segment, float* to) const {
    const int64_t stride = matrix.stride;
    for (int64_t k = 0; k < segment.size; k += 2, to += kLanes) {
      const float* from = matrix.data + (segment.begin + k) * stride + rows.begin;
      for (int64_t tile = 0, row = 0; row < rows.size; ++tile, row += tile_rows) {
        for (const int64_t ahead : {2 * kRowsAhead, 2 * kRowsAhead + 1})
          __builtin_prefetch(from + ahead * stride + row, 0, 2);
        const Vec odd = k + 1 < segment.size ? load(from + stride + row, rows.size - row) : Vec(0);
        pair_up(load(from + row, rows.size - row), odd)
            .store(to + Unit::tile_offset(tile, tile_rows));
      }
    }
  }
};
#endif

struct PairedWeight {
  static constexpr int64_t kChain = PairUnit::kDepth;
  Panels<Bf16Pair> panels;

  static PairedRows<> left(const Rows& rows) { return {rows}; }

  PairedWeight matrix(int64_t index, const PackedMatrix& shape) const {
    return {panels.matrix(index, shape)};
  }

  template <class Body>
  void with_block(int64_t panel, Range segment, int64_t /*tiles*/, float* /*scratch*/,
                  const Body& body) const {
    body(panels.at(panel, segment.begin));
  }

  Lookahead lookahead(int64_t panel, int64_t begin, int64_t tile, int64_t tiles) const {
    return panels.share_of_block(panel, {begin, kChain}, tile, tiles);
  }
};

// E4M3 codes are exact in BF16, and so are their products with MXFP8's scales.
template <class Scale>
struct PairedQuantisedWeight {
  static constexpr bool kIsMx = std::is_same_v<Scale, E8m0>;
  // MXFP8's blocks are one step of AMX, whose sums would have to be stored after each.
  static constexpr bool kScalesCodes = kIsMx && kHasAmx;
  static constexpr int64_t kBlock = QuantisedWeight<Scale>::kChain;
  static constexpr int64_t kChain = kScalesCodes ? PairUnit::kDepth : kBlock;
  QuantisedWeight<Scale> weight;

  static PairedRows<!kIsMx> left(const Rows& rows) { return {rows}; }

  PairedQuantisedWeight matrix(int64_t index, const PackedMatrix& shape) const {
    return {weight.matrix(index, shape)};
  }

  template <class Body>
  void with_block(int64_t panel, Range segment, int64_t tiles, float* scratch,
                  const Body& body) const {
    alignas(64) std::array<float, PairUnit::kDepth / kBlock * kPanel> factors;
    weight.read_scales(panel, segment, factors.data());
    const E4m3* codes = weight.codes.at(panel, segment.begin);
    if constexpr (!kHasAmx) {
      if (tiles == 1) return body(codes, factors.data());  // Widened in registers.
    }
    widen(codes, round_up(segment.size, kPairStep), factors.data(), scratch);
    body(as_pairs(scratch), kScalesCodes ? nullptr : factors.data());
  }

  static void widen(const E4m3* codes, int64_t depth, const float* factors, float* to) {
    for (int64_t k = 0; k < depth; k += 2, codes += 2 * kPanel, to += kPanel) {
      // AMX's chains are too short to hide the next block's fetch by themselves.
      if constexpr (kHasAmx) __builtin_prefetch(codes + PairUnit::kDepth * kPanel, 0, 2);
      PanelRow even = load_row(codes);
      PanelRow odd = load_row(codes + kPanel);
      if constexpr (kScalesCodes) {
        const PanelRow scales = load_row(factors + k / kBlock * kPanel);
        even = even * scales;
        odd = odd * scales;
      }
      store_row(exact_pairs(even, odd), to);
    }
  }

  Lookahead lookahead(int64_t panel, int64_t begin, int64_t tile, int64_t tiles) const {
    return weight.codes.share_of_block(panel, {begin, PairUnit::kDepth}, tile, tiles);
  }
};

// The weight's words pair its inputs, and this product needs pairs of outputs.
struct PairedTransposedWeight {
  static constexpr int64_t kChain = PairUnit::kDepth;
  Panels<Bf16Pair> panels;

  static PairedRows<> left(const Rows& rows) { return {rows}; }

  PairedTransposedWeight matrix(int64_t index, const PackedMatrix& shape) const {
    return {panels.matrix(index, shape)};
  }

  template <class Body>
  void with_block(int64_t panel, Range segment, int64_t /*tiles*/, float* scratch,
                  const Body& body) const {
    const int64_t words = ceil_div(std::min(kPanel, panels.inputs - panel * kPanel), 2);
    for (int64_t k = 0; k < segment.size; k += kPanel) {
      transpose_square(panels.at((segment.begin + k) / kPanel, panel * kPanel), words,
                       scratch + k / 2 * kPanel);
    }
    body(as_pairs(scratch));
  }

  // From [words][kPanel outputs] to [kPanel / 2][kPanel inputs].
  static void transpose_square(const Bf16Pair* from, int64_t words, float* to) {
    alignas(64) std::array<float, kLanes * kPanel> by_input;
    alignas(64) std::array<float, kLanes * kPanel> by_output;
    for (int64_t i = 0; i < kLanes; ++i) {
      store_row(i < words ? load_row(from + i * kPanel) : PairRow{Bits(0), Bits(0)},
                &by_input[i * kPanel]);
    }
    transpose(by_input.data(), kLanes, kPanel, by_output.data(), kLanes);
    for (int64_t i = 0; i < kLanes; ++i) {
      const float* outputs = &by_output[2 * i * kLanes];
      const auto [even, odd] = swap_halves(Bits::loadu(outputs), Bits::loadu(outputs + kLanes));
      const auto [low, high] = at::vec::interleave2(from_bits(even), from_bits(odd));
      store_row(PanelRow{low, high}, to + i * kPanel);
    }
  }

  Lookahead lookahead(int64_t panel, int64_t begin, int64_t tile, int64_t /*tiles*/) const {
    return panels.square_of_block(panel, {begin, kChain}, tile);
  }
};

struct PairedColumns {
  static constexpr int64_t kChain = PairUnit::kDepth;
  Columns matrix;

  static PairedTransposedRows left(const TransposedRows& rows) { return {rows}; }

  PairedColumns from_row(int64_t row) const { return {matrix.from_row(row)}; }

  template <class Body>
  void with_block(int64_t panel, Range segment, int64_t /*tiles*/, float* scratch,
                  const Body& body) const {
    round_panel(segment.size, scratch, [&](int64_t k) {
      return load_row(matrix.source(segment.begin + k) + panel * kPanel,
                      matrix.columns - panel * kPanel);
    });
    body(as_pairs(scratch));
  }

  Lookahead lookahead(int64_t panel, int64_t begin, int64_t tile, int64_t tiles) const {
    return tile < 2 ? matrix.lookahead(panel, begin, tile, tiles)
                    : Lookahead{reinterpret_cast<const char*>(matrix.data), 0};
  }
};

}  // namespace samestep::cpu::SAMESTEP_ISA
