#pragma once

#include <cstdint>
#include <vector>

#include "kernels/attention_layout.h"
#include "kernels/cuda/stream.h"

// Attention over a paged BF16 cache. It is made for decoding, but is right for any row of a
// segment. A row's result depends on its context alone, not on the batch or on the pages.
namespace samestep::cuda {

// An AttentionLayout as the kernels read it. One upload serves every layer.
struct PageTable {
  static constexpr int64_t kEntryBytes = 16;  // For each row, and for each tile.

  explicit PageTable(const AttentionLayout& layout);

  std::vector<int32_t> words;
  int64_t rows = 0;
  int64_t longest = 0;  // The most keys that a row sees.
};

struct PagedAttention {
  AttentionShape shape;
  int64_t rows = 0;
  int64_t longest = 0;             // PageTable::longest, or more.
  const int32_t* pages = nullptr;  // PageTable::words, aligned to 16 bytes.
  const float* qkv = nullptr;      // [rows, shape.width()]
  uint16_t* store = nullptr;       // BF16 [slots, 2, kv_heads, head_dim], aligned to 16 bytes.
  float* out = nullptr;            // [rows, shape.query_width()]
  float* scratch = nullptr;
  int64_t scratch_floats = 0;  // At least what one row needs. Rows that lack room take turns.
};

// Heads of any size up to 64, and of multiples of 8 up to 256.
bool supports(const AttentionShape& shape);

// The floats to give it. However many rows there are, they stay within 64 MiB or what one needs.
int64_t attention_scratch(const AttentionShape& shape, int64_t rows, int64_t longest);

// Rounds the rows' keys and values into their slots, then attends.
void attend(const PagedAttention& args, Stream stream);

}  // namespace samestep::cuda
