#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "train/data_order.h"

namespace samestep {

// Which prompts are still to come: the backlog, and then all from the position on.
struct DataCursor {
  DataPosition position;
  std::vector<int64_t> backlog = {};  // Rows that were drawn, but neither trained nor dropped.
  int64_t settled = 0;                // How many were trained or dropped.

  int64_t prompts_left(const DataOrder& order) const {
    return order.batches_left(position) * order.batch_size() + std::ssize(backlog);
  }
};

// For a dataset in which row i has become row numbers[i], or has gone if that is negative. The
// epoch goes on with the rows that it had left, in their order.
DataCursor renumber(DataCursor cursor, const DataOrder& order, std::span<const int64_t> numbers);

struct Prompt {
  int64_t id = 0;  // From 0 up, within this process.
  int64_t row = 0;
};

// Tracks every prompt. Prompts are drawn in batches and settled (trained or dropped) in any order.
// A run that resumes from a cursor gets exactly those that were not settled.
class PromptLedger {
 public:
  PromptLedger(DataOrder order, DataCursor start)
      : order_(std::move(order)), next_(std::move(start)), marks_{{0, next_}} {}

  int64_t prompts_left() const { return next_.prompts_left(order_); }
  // A prompt's number over the whole run. If prompts settle in order, a resume does not change it.
  int64_t ordinal_of(int64_t id) const { return next_.settled + id; }
  // A batch, or all that are left.
  std::vector<Prompt> draw();
  // The prompt has been trained on, or dropped for good.
  void settle(int64_t id);
  // Batches that have no settled prompt, nor any after them, count as never drawn.
  DataCursor cursor() const;

 private:
  DataOrder order_;
  DataCursor next_;  // Its `settled` keeps the starting value.
  int64_t next_id_ = 0;
  // The cursor after each batch, by the next id. The first follows the newest settled prompt.
  std::map<int64_t, DataCursor> marks_;
  int64_t settled_until_ = 0;             // One past the highest id that is settled.
  std::map<int64_t, int64_t> unsettled_;  // Rows, by id.
};

}  // namespace samestep
