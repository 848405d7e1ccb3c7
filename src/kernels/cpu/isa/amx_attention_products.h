#pragma once

#include "kernels/cpu/isa/amx.h"
#include "kernels/cpu/isa/attention_products.h"

// Attention's products on AMX, for keys and values in BF16.
namespace samestep::cpu::SAMESTEP_ISA {

// Queries and weights are split into two BF16 terms, which keeps the accuracy of the FMAs' result.
// The second term is cheap beside the softmax. A run of keys must begin on a multiple of kPairStep,
// as the steps of a sum are then the same wherever the tiles of the cache are cut.
class AmxForward {
  static_assert(kTileSlots == kPanel && kSpanKeys % kPairStep == 0);
  static constexpr int64_t kWeightStride = kSpanKeys + kLanes;

 public:
  static constexpr int64_t kRows = Amx::kRows;

  static int64_t scratch_floats(int64_t head_dim) {
    return kBlockQueries * round_up(head_dim, kPanel) + kRows * kWeightStride +
           std::max(kSpanKeys / 2 * kPanel, HeadStore<Bf16>::panel_floats(head_dim));
  }

  AmxForward(const HeadStore<Bf16>& store, float* scratch)
      : store_(store),
        width_(round_up(store.head_dim(), kPanel)),
        queries_(scratch),
        weights_(queries_ + kBlockQueries * width_),
        values_(weights_ + kRows * kWeightStride) {}

  void set_query(int64_t index, const float* query) {
    split_row(query, store_.head_dim(), queries_ + index * width_, width_ / 2);
  }

  void score(Range queries, Keys keys, float* scores) {
    for (TileCursor own(keys); own.is_valid(); own.advance()) {
      // Each input of the product prefetches a row of keys, and one of values.
      const Lookahead ahead{reinterpret_cast<const char*>(store_.keys(own.index_to_prefetch(), 0)),
                            2 * kPanel * sizeof(Bf16)};
      amx_.add({queries_ + queries.begin * width_, width_,
                store_.key_panel(own.index(), 0, values_), scores + own.offset(), kScoreStride,
                queries.size, width_, /*first=*/true, width_ / 2, ahead});
    }
  }

  void mix(int64_t queries, Keys keys, const float* weights, float* sums) {
    const int64_t depth = keys.positions.size;
    for (int64_t i = 0; i < queries; ++i)
      split_row(weights + i * kScoreStride, depth, weights_ + i * kWeightStride, kSpanKeys / 2);
    std::array<const Bf16*, kSpanKeys> rows;
    for (TileCursor own(keys); own.is_valid(); own.advance()) {
      const Range slots = own.slots();
      for (int64_t slot = slots.begin; slot < slots.end(); ++slot)
        rows[own.offset() + slot] = store_.values(own.index(), 0) + slot * kPanel;
    }
    for (int64_t dim = 0; dim < width_; dim += kPanel) {
      pair_values(std::span(rows).first(depth), dim);
      amx_.add({weights_, kWeightStride, values_, sums + dim, width_, queries, depth,
                /*first=*/false, kSpanKeys / 2});
    }
  }

 private:
  // A stored word pairs two dimensions, and the product needs pairs of positions.
  void pair_values(std::span<const Bf16* const> rows, int64_t dim) {
    const auto words = [&](int64_t key) {
      return key < std::ssize(rows) ? Bits::loadu(rows[key] + dim * kTileSlots) : Bits(0);
    };
    for (int64_t key = 0; key < round_up(std::ssize(rows), kPairStep); key += 2)
      store_row(swap_halves(words(key), words(key + 1)), values_ + key / 2 * kPanel);
  }

  Amx amx_;
  HeadStore<Bf16> store_;
  int64_t width_;
  float* queries_;  // Each row has its first terms, then its second ones, as has the next.
  float* weights_;
  float* values_;  // Or keys, while they are scored.
};

// Rounds both operands of each product, which has at most kQueries rows.
class AmxBackward {
 public:
  static constexpr int64_t kQueries = 2 * Amx::kRows;
  static constexpr Precision kGradients = Precision::kBfloat16;

  void add(const BlockProduct& product) { run(product, /*remainder=*/0); }
  // The left matrix must be row-major, and BF16 must hold the right one.
  void add_exactly(const BlockProduct& product) { run(product, kDepth / 2); }

 private:
  static constexpr int64_t kDepth = 64;  // Packed at once.
  static constexpr int64_t kStride = kDepth + kLanes;

  void run(const BlockProduct& product, int64_t remainder) {
    const int64_t columns = product.columns;
    for (int64_t k = 0; k < product.depth; k += kDepth) {
      const int64_t depth = std::min(kDepth, product.depth - k);
      pack_left(product.left, product.rows, {k, depth}, remainder);
      for (int64_t column = 0; column < columns; column += kPanel) {
        const float* right = product.right + k * columns + column;
        round_panel(depth, right_.data(), [=](int64_t i) { return load_row(right + i * columns); });
        for (int64_t row = 0; row < product.rows; row += Amx::kRows) {
          amx_.add({&left_[row * kStride], kStride, right_.data(),
                    product.result + row * columns + column, columns,
                    std::min(Amx::kRows, product.rows - row), depth, /*first=*/false, remainder});
        }
      }
    }
  }

  void pack_left(const Strided& left, int64_t rows, Range inputs, int64_t remainder) {
    const float* first = left.data + inputs.begin * left.depth_stride;
    if (left.depth_stride != 1) return pack_transposed(first, left.depth_stride, rows, inputs.size);
    for (int64_t row = 0; row < rows; ++row) {
      const float* from = first + row * left.row_stride;
      if (remainder != 0) {
        split_row(from, inputs.size, &left_[row * kStride], remainder);
      } else {
        round_row(from, inputs.size, &left_[row * kStride]);
      }
    }
  }

  void pack_transposed(const float* from, int64_t stride, int64_t rows, int64_t depth) {
    for (int64_t k = 0; k < depth; k += kPanel) {
      for (int64_t row = 0; row < rows; row += kLanes) {
        round_transposed(from + k * stride + row, stride, depth - k, rows - row,
                         &left_[row * kStride + k / 2], kStride);
      }
    }
  }

  alignas(64) std::array<float, kQueries * kStride> left_;
  alignas(64) std::array<float, kDepth / 2 * kPanel> right_;
  Amx amx_;
};

}  // namespace samestep::cpu::SAMESTEP_ISA
