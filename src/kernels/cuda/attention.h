#pragma once

#include <cstdint>
#include <vector>

#include "kernels/attention_layout.h"
#include "kernels/cuda/stream.h"

// Attention over a paged BF16 cache. It is optimised for decoding, but correct for any row of a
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
  // At least one row's. If the scratch is too small for the batch, rows run in several launches.
  int64_t scratch_floats = 0;
};

// head_dim may be anything up to 64, or a multiple of 8 up to 256.
bool supports(const AttentionShape& shape);

// The scratch size in floats: enough for one row at least, and otherwise at most 64 MiB.
int64_t attention_scratch(const AttentionShape& shape, int64_t rows, int64_t longest);

// Rounds the rows' keys and values into their slots, then attends.
void attend(const PagedAttention& args, Stream stream);

}  // namespace samestep::cuda
