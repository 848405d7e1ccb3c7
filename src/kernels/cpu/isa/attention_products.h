#pragma once

#include "kernels/cpu/isa/kv_store.h"

// Attention's products on FMAs. amx_attention_products.h has the same classes for AMX.
namespace samestep::cpu::SAMESTEP_ISA {

constexpr int64_t kSpanKeys = 256;
constexpr int64_t kBlockQueries = 96;
// Scores are stored a whole panel at a time, so some spill over both ends of a span.
constexpr int64_t kScoreStride = kSpanKeys + kTileSlots;

// A score is one chain over the head, and a result one chain over positions.
template <class Stored>
class FmaForward {
 public:
  static constexpr int64_t kRows = kTileRows;  // The most queries in one call.

  static int64_t scratch_floats(int64_t head_dim) {
    return head_dim * kBlockQueries + HeadStore<Stored>::panel_floats(head_dim);
  }

  FmaForward(const HeadStore<Stored>& store, float* scratch) : store_(store), queries_(scratch) {}

  void set_query(int64_t index, const float* query) {
    for (int64_t dim = 0; dim < store_.head_dim(); ++dim)
      queries_[dim * kBlockQueries + index] = query[dim];
  }

  void score(Range queries, Keys keys, float* scores) const {
    with_tile_rows(queries.size, [&](auto rows) {
      score_rows<decltype(rows)::value>(queries_ + queries.begin, keys, scores);
    });
  }

  // Adds the weighted values to rows of whole panels.
  void mix(int64_t queries, Keys keys, const float* weights, float* sums) const {
    with_tile_rows(queries, [&](auto rows) {
      for (int64_t dim = 0; dim < store_.head_dim(); dim += kPanel)
        mix_rows<decltype(rows)::value>(keys, weights, dim, sums + dim);
    });
  }

 private:
  template <int64_t Rows>
  [[gnu::noinline]] void score_rows(const float* queries, Keys keys, float* scores) const {
    const int64_t head_dim = store_.head_dim();
    for (TileCursor own(keys); own.is_valid(); own.advance()) {
      const Range slots = own.slots();
      for (int64_t slot = slots.begin / kPanel * kPanel; slot < slots.end(); slot += kPanel) {
        const Stored* panel =
            store_.key_panel(own.index(), slot, queries_ + head_dim * kBlockQueries);
        const Stored* values = store_.values(own.index(), 0) + slot * head_dim;
        const Stored* next = store_.keys(own.index_to_prefetch(), slot);
        Tile<Rows> tile;
        for (int64_t dim = 0; dim < head_dim; ++dim) {
          __builtin_prefetch(values + dim * kPanel, 0, 2);
          __builtin_prefetch(next + dim * kPanel, 0, 2);
          tile.add_product(queries + dim * kBlockQueries, 1, load_row(panel + dim * kPanel));
        }
        tile.for_rows([&](int64_t row, const PanelRow& sum) {
          store_row(sum, scores + row * kScoreStride + own.offset() + slot);
        });
      }
    }
  }

  template <int64_t Rows>
  [[gnu::noinline]] void mix_rows(Keys keys, const float* weights, int64_t dim, float* sums) const {
    const int64_t stride = round_up(store_.head_dim(), kPanel);
    Tile<Rows> tile;
    tile.load_rows(sums, stride);
    // One loop over the keys, since GCC keeps the tile in memory around a loop within a loop.
    TileCursor own(keys);
    const Stored* values = store_.values(own.index(), dim) + own.slots().begin * kPanel;
    for (int64_t key = 0, end = own.slots().size; key < keys.positions.size;
         ++key, values += kPanel) {
      if (key == end) [[unlikely]] {
        own.advance();
        values = store_.values(own.index(), dim);
        end += own.slots().size;
      }
      tile.add_product(weights + key, kScoreStride, load_row(values));
    }
    tile.store_rows(sums, stride);
  }

  HeadStore<Stored> store_;
  float* queries_;  // [head_dim][kBlockQueries], and then room for a panel of keys.
};

struct Strided {
  const float* data;
  int64_t row_stride;  // One of the two strides is 1.
  int64_t depth_stride;
};

// result += left[rows, depth] right[depth, columns], where columns is a multiple of kPanel.
struct BlockProduct {
  Strided left;
  const float* right;
  int64_t rows;
  int64_t depth;
  int64_t columns;
  float* result;
};

struct FmaBackward {
  static constexpr int64_t kQueries = 48;  // In a block.
  static constexpr Precision kGradients = Precision::kFloat32;

  static void add(const BlockProduct& product) {
    const auto [left, right, rows, depth, columns, result] = product;
    for (int64_t column = 0; column < columns; column += kPanel) {
      for (int64_t first = 0; first < rows; first += kTileRows) {
        with_tile_rows(std::min(kTileRows, rows - first), [&](auto tile_rows) {
          Tile<decltype(tile_rows)::value> tile;
          for (int64_t k = 0; k < depth; ++k) {
            tile.add_product(left.data + first * left.row_stride + k * left.depth_stride,
                             left.row_stride, load_row(right + k * columns + column));
          }
          tile.for_rows([&](int64_t row, const PanelRow& sum) {
            float* to = result + (first + row) * columns + column;
            store_row(load_row(to) + sum, to);
          });
        });
      }
    }
  }

  // For the scores, which must be those of the forward pass to FP32's rounding.
  static void add_exactly(const BlockProduct& product) { add(product); }
};

}  // namespace samestep::cpu::SAMESTEP_ISA
