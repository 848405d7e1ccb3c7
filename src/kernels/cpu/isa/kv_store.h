#pragma once

#include <array>
#include <cstring>

#include "kernels/attention_layout.h"
#include "kernels/cpu/isa/chain.h"

// How keys and values lie in their tiles.
namespace samestep::cpu::SAMESTEP_ISA {

static_assert(kTileSlots % kPanel == 0);

inline int64_t key_dims(const AttentionShape& shape) {
  if (shape.values_are_keys) return 0;
  return kHasAmx ? round_up(shape.head_dim, kPairStep) : shape.head_dim;
}

inline int64_t values_per_head(const AttentionShape& shape) {
  return kTileSlots * (key_dims(shape) + round_up(shape.head_dim, kPanel));
}

inline int64_t values_per_tile(const AttentionShape& shape) {
  return shape.kv_heads * values_per_head(shape);
}

// In a tile, keys are panels of slots, [head_dim][kPanel]; values are panels of dimensions,
// [kTileSlots][kPanel]. Both can then stand on the right of a product as they are. For AMX, BF16
// keys are in pairs of dimensions. Where the values are the keys, only they are stored.
template <class Stored>
class HeadStore {
 public:
  HeadStore(Stored* data, const AttentionShape& shape, int64_t kv_head)
      : data_(data + kv_head * values_per_head(shape)),
        tile_stride_(values_per_tile(shape)),
        head_dim_(shape.head_dim),
        key_dims_(key_dims(shape)) {}

  int64_t head_dim() const { return head_dim_; }

  static int64_t panel_floats(int64_t head_dim) { return round_up(head_dim, kPanel) * kPanel; }

  Stored* keys(int64_t tile, int64_t first_slot) const {
    return data_ + tile * tile_stride_ + first_slot * key_dims_;
  }
  // The same to read. Keys that are not stored are made in `scratch`, which has panel_floats.
  const Stored* key_panel(int64_t tile, int64_t first_slot, float* scratch) const {
    if (key_dims_ > 0) return keys(tile, first_slot);
    auto* panel = reinterpret_cast<Stored*>(scratch);
    for (int64_t dim = 0; dim < head_dim_; dim += kPanel)
      transpose_square(values(tile, dim) + first_slot * kPanel, panel + dim * kPanel);
    return panel;
  }
  Stored* values(int64_t tile, int64_t first_dim) const {
    return data_ + tile * tile_stride_ + kTileSlots * (key_dims_ + first_dim);
  }

  void write(int64_t slot, const float* key, const float* value) const {
    const int64_t tile = slot / kTileSlots;
    const int64_t place = slot % kTileSlots;
    Stored* panel = keys(tile, place / kPanel * kPanel);
    for (int64_t dim = 0; dim < head_dim_; dim += kPanel) {
      const int64_t count = std::min(kPanel, head_dim_ - dim);
      store_row(load_row(value + dim, count), values(tile, dim) + place * kPanel);
      if (key_dims_ > 0) write_key(key + dim, count, panel + dim * kPanel, place % kPanel);
    }
  }

 private:
  static constexpr bool kRounds = std::is_same_v<Stored, Bf16>;

  static void transpose_square(const Stored* values, Stored* keys) {
    alignas(64) std::array<float, kPanel * kPanel> by_slot;
    alignas(64) std::array<float, kPanel * kPanel> by_dim;
    for (int64_t at = 0; at < kPanel * kPanel; at += kPanel)
      store_row(load_row(values + at), &by_slot[at]);
    transpose(by_slot.data(), kPanel, kPanel, by_dim.data(), kPanel);
    const auto row = [&](int64_t dim) { return load_row(&by_dim[dim * kPanel]); };
#ifdef SAMESTEP_AMX
    if constexpr (kRounds) return round_panel(kPanel, reinterpret_cast<float*>(keys), row);
#endif
    for (int64_t dim = 0; dim < kPanel; ++dim) store_row(row(dim), keys + dim * kPanel);
  }

  static void write_key(const float* key, int64_t count, Stored* rows, int64_t column) {
    std::array<float, kPanel> rounded;
    copy_padded(key, count, kRounds ? Precision::kBfloat16 : Precision::kFloat32, rounded.data(),
                kPanel);
    if constexpr (kHasAmx && kRounds) {
      for (int64_t i = 0; i < kPanel; i += 2) {
        const uint32_t pair =
            std::bit_cast<uint32_t>(rounded[i]) >> 16 | std::bit_cast<uint32_t>(rounded[i + 1]);
        std::memcpy(rows + i * kPanel + 2 * column, &pair, sizeof(pair));
      }
    } else {
      for (int64_t i = 0; i < count; ++i) set_column(rows + i * kPanel, column, rounded[i]);
    }
  }

  Stored* data_;
  int64_t tile_stride_;
  int64_t head_dim_;
  int64_t key_dims_;
};

// A run of positions in a context. It is not empty.
struct Keys {
  const KeyTile* context;
  Range positions;
};

// Walks through the tiles that hold a run of keys.
class TileCursor {
 public:
  explicit TileCursor(Keys keys)
      : tile_(keys.context), offset_(-keys.positions.begin), keys_(keys.positions.size) {
    while (offset_ + tile_->count <= 0) advance();
  }

  bool is_valid() const { return offset_ < keys_; }
  void advance() { offset_ += tile_++->count; }

  int64_t index() const { return tile_->index; }
  int64_t index_to_prefetch() const { return tile_[offset_ + tile_->count < keys_ ? 1 : 0].index; }
  // The place of the tile's first slot in the run, which may be before its start.
  int64_t offset() const { return offset_; }
  Range slots() const { return Range{-offset_, keys_}.overlap({0, tile_->count}); }

 private:
  const KeyTile* tile_;
  int64_t offset_;
  int64_t keys_;
};

}  // namespace samestep::cpu::SAMESTEP_ISA
