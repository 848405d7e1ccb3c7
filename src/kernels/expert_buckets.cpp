#include "kernels/expert_buckets.h"

#include <algorithm>
#include <numeric>

#include "core/types.h"

namespace samestep {

ExpertBuckets::ExpertBuckets(std::span<const int64_t> chosen, int64_t top_k, int64_t experts)
    : top_k(top_k),
      expert_of_choice(chosen.begin(), chosen.end()),
      row_of_choice(chosen.size()),
      token_of_row(chosen.size()),
      first_row(experts + 1) {
  for (const int64_t expert : chosen) ++first_row.at(expert + 1);
  std::partial_sum(first_row.begin(), first_row.end(), first_row.begin());
  std::vector<int64_t> next_row = first_row;
  for (int64_t choice = 0; choice < std::ssize(chosen); ++choice) {
    row_of_choice[choice] = next_row[chosen[choice]]++;
    token_of_row[row_of_choice[choice]] = choice / top_k;
  }
}

void ExpertBuckets::cut_into_blocks(int64_t max_rows) {
  blocks.clear();
  for (int64_t expert = 0; expert < experts(); ++expert) {
    const int64_t end = first_row[expert + 1];
    for (int64_t row = first_row[expert]; row < end; row += blocks.back().rows) {
      blocks.push_back({expert, row, ceil_div(end - row, ceil_div(end - row, max_rows))});
    }
  }
  std::ranges::stable_sort(blocks, std::greater(), &Block::rows);
}

}  // namespace samestep
