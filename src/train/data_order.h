#pragma once

#include <cstdint>
#include <vector>

#include "core/random.h"

namespace samestep {

// The next row to draw. With the seed, this is the whole state of the data loader.
struct DataPosition {
  int64_t epoch = 0;
  int64_t offset = 0;
};

// Draws a dataset's rows in batches, epoch after epoch. An incomplete last batch is dropped.
class DataOrder {
 public:
  DataOrder(int64_t rows, int64_t batch_size, int64_t epochs, bool shuffle, RandomKey key);

  int64_t rows() const { return rows_; }
  int64_t batch_size() const { return batch_size_; }
  int64_t batches_left(DataPosition position) const;
  // Needs batches_left(position) > 0, and advances the position.
  std::vector<int64_t> next_batch(DataPosition& position);
  // The rows that the epoch would still draw from `position`, in a dataset of this size.
  std::vector<int64_t> rest_of_epoch(DataPosition position, int64_t rows) const;

 private:
  int64_t rows_;
  int64_t batch_size_;
  int64_t epochs_;
  bool shuffle_;
  RandomKey key_;
  int64_t shuffled_epoch_ = -1;
  std::vector<int64_t> shuffled_;
};

}  // namespace samestep
