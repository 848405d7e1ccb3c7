#pragma once

#include <cstdint>
#include <vector>

#include "kernels/attention_layout.h"

// An AttentionLayout as tasks for the kernels. One plan serves every layer.
namespace samestep::cuda {

// A query's keys are cut into spans, counted from position 0, and spans into blocks. These two
// numbers define attention's bits. How the work is shared out among tasks does not.
constexpr int kSpanKeys = 256;
constexpr int kBlockKeys = kLargestKeyBlock;

// The queries in a task, if its rows have no more heads to a key than the plan was made for.
constexpr int kWholeTaskQueries = 128;
constexpr int kSplitTaskQueries = 16;
constexpr int kKeyTaskKeys = 128;

// A context's positions, from the end of the run before, lie at position + offset. That is a slot
// of the store, or without one a row of the batch.
struct alignas(8) KeyRun {
  int32_t end;
  int32_t offset;
};

struct alignas(16) AttentionRow {
  int32_t keys = 0;  // Up to its own. A row that pads a batch has none, and gets zeros.
  // If split tasks attend for it, span s from first_span on is partial result number `base + s`.
  // That of the first includes all spans before.
  int32_t base = 0;
  int32_t first_span = 0;
  int32_t end_span = 0;
};

// Consecutive rows that agree on where some whole spans of keys lie. One without rows ends a list.
struct alignas(8) QueryTask {
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t first_key = 0;  // It begins a block. Under a window it need not begin a span.
  int32_t end_key = 0;
  int32_t first_run = 0;  // It holds first_key.
  int32_t last_span = 0;
};

struct AttentionOptions {
  bool is_cached = false;
  int64_t group = 1;  // Query heads to a key head. A wrong number costs only speed.
  // With any, a segment of one row is split into at most so many tasks, to fill the card.
  int64_t partials_per_row = 0;
  int64_t window = 0;  // As in AttentionShape.

  bool operator==(const AttentionOptions&) const = default;
};

struct AttentionPlan {
  AttentionPlan(const AttentionLayout& layout, const AttentionOptions& options);

  std::vector<AttentionRow> rows;
  std::vector<KeyRun> runs;
  std::vector<QueryTask> whole;  // These take all of their rows' keys.
  std::vector<QueryTask> split;
  int64_t partials = 0;
};

// Enough tasks for any card. For 32 heads of 128, their partial results take 66 MiB.
constexpr int64_t kMostPartials = 4096;

// Some keys of a batch without a store, and some of the rows that read them.
struct alignas(8) KeyTask {
  int32_t first_row;
  int32_t keys;
  int32_t position;
  int32_t first_reader;
  int32_t readers;
  int32_t partial;  // Negative if it has all of the readers.
};

// Keys whose gradient is a sum of partial results.
struct alignas(16) KeySum {
  int32_t first_row;
  int32_t keys;
  int32_t first_partial;
  int32_t partials;
};

constexpr int64_t kMostKeyPartials = 128;

// For the backward pass. A shared prompt has far more readers than other keys, and they are split.
struct KeyPlan {
  KeyPlan(const AttentionLayout& layout, int64_t window);

  std::vector<KeyTask> tasks;
  std::vector<KeySum> sums;
  int64_t partials = 0;
};

}  // namespace samestep::cuda
