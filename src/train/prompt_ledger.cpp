#include "train/prompt_ledger.h"

#include <algorithm>

namespace samestep {

DataCursor renumber(DataCursor cursor, const DataOrder& order, std::span<const int64_t> numbers) {
  std::vector<int64_t>& rows = cursor.backlog;
  std::ranges::copy(order.rest_of_epoch(cursor.position, std::ssize(numbers)),
                    std::back_inserter(rows));
  for (int64_t& row : rows) row = numbers[row];
  std::erase_if(rows, [](int64_t row) { return row < 0; });
  cursor.position.offset = order.rows();
  return cursor;
}

std::vector<Prompt> PromptLedger::draw() {
  std::vector<int64_t>& rows = next_.backlog;
  const int64_t size = std::min(order_.batch_size(), prompts_left());
  if (std::ssize(rows) < size)
    std::ranges::copy(order_.next_batch(next_.position), std::back_inserter(rows));
  std::vector<Prompt> batch;
  for (int64_t i = 0; i < size; ++i) {
    unsettled_[next_id_] = rows[i];
    batch.push_back({next_id_++, rows[i]});
  }
  rows.erase(rows.begin(), rows.begin() + size);
  marks_[next_id_] = next_;
  return batch;
}

void PromptLedger::settle(int64_t id) {
  unsettled_.erase(id);
  settled_until_ = std::max(settled_until_, id + 1);
  marks_.erase(marks_.begin(), marks_.lower_bound(settled_until_));
}

DataCursor PromptLedger::cursor() const {
  const auto& [end, mark] = *marks_.begin();
  DataCursor cursor{mark.position, {}, ordinal_of(next_id_) - std::ssize(unsettled_)};
  for (auto it = unsettled_.begin(); it != unsettled_.lower_bound(end); ++it)
    cursor.backlog.push_back(it->second);
  std::ranges::copy(mark.backlog, std::back_inserter(cursor.backlog));
  return cursor;
}

}  // namespace samestep
