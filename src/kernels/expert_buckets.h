#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/interval.h"

namespace samestep {

// The routers' choices, sorted into one run of rows for each expert. Nothing is dropped or padded.
// Choice c belongs to token c / top_k. A token's choices ascend by expert. Those of experts that
// are not held become -1, which stands for no choice and gets no row. They come first or last.
struct ExpertBuckets {
  // A run of one expert's rows. A crowded expert has several, so that threads can share it.
  struct Block {
    int64_t expert;  // Counted from the first one held.
    int64_t row;
    int64_t rows;
  };

  ExpertBuckets(std::span<const int64_t> chosen, int64_t top_k, Interval held, int64_t all_experts);
  ExpertBuckets(std::span<const int64_t> chosen, int64_t top_k, int64_t experts)
      : ExpertBuckets(chosen, top_k, {0, experts}, experts) {}

  // Fills `blocks`, cutting each expert's rows evenly.
  void cut_into_blocks(int64_t max_rows);

  int64_t tokens() const { return std::ssize(expert_of_choice) / top_k; }
  int64_t experts() const { return std::ssize(first_row) - 1; }
  int64_t rows() const { return first_row.back(); }

  int64_t top_k;
  int64_t all_experts;
  std::vector<int64_t> expert_of_choice;
  std::vector<int64_t> row_of_choice;
  std::vector<int64_t> token_of_row;
  std::vector<int64_t> first_row;  // By held expert, and then the end.
  std::vector<Block> blocks;       // Largest first.
};

}  // namespace samestep
