#include "train/data_order.h"

#include <algorithm>
#include <limits>

#include "core/error.h"

namespace samestep {

DataOrder::DataOrder(int64_t rows, int64_t batch_size, int64_t epochs, bool shuffle, RandomKey key)
    : rows_(rows), batch_size_(batch_size), epochs_(epochs), shuffle_(shuffle), key_(key) {
  if (rows < batch_size) {
    throw InputError("data.train has ", rows, " usable rows, but a step draws ", batch_size,
                     ". Add rows, or lower grpo.num_prompts_per_step");
  }
  epochs_ = std::min(epochs, std::numeric_limits<int64_t>::max() / rows);
}

int64_t DataOrder::batches_left(DataPosition position) const {
  if (position.epoch >= epochs_) return 0;
  return std::max<int64_t>(rows_ - position.offset, 0) / batch_size_ +
         (epochs_ - position.epoch - 1) * (rows_ / batch_size_);
}

std::vector<int64_t> DataOrder::next_batch(DataPosition& position) {
  if (position.offset + batch_size_ > rows_) position = {position.epoch + 1, 0};
  if (shuffle_ && std::exchange(shuffled_epoch_, position.epoch) != position.epoch) {
    shuffled_ = key_.child(position.epoch).permutation(rows_);
  }
  std::vector<int64_t> rows(batch_size_);
  for (int64_t& row : rows) {
    row = shuffle_ ? shuffled_[position.offset] : position.offset;
    ++position.offset;
  }
  return rows;
}

std::vector<int64_t> DataOrder::rest_of_epoch(DataPosition position, int64_t rows) const {
  std::vector<int64_t> rest;
  if (rows < batch_size_) return rest;
  DataOrder order(rows, batch_size_, epochs_, shuffle_, key_);
  while (position.offset + batch_size_ <= rows)
    std::ranges::copy(order.next_batch(position), std::back_inserter(rest));
  return rest;
}

}  // namespace samestep
