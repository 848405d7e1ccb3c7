#include "kernels/expert_buckets.h"

#include <algorithm>
#include <numeric>

#include "core/types.h"

namespace samestep {

ExpertBuckets::ExpertBuckets(std::span<const int64_t> chosen, int64_t top_k, Interval held,
                             int64_t all_experts)
    : top_k(top_k),
      all_experts(all_experts),
      expert_of_choice(chosen.begin(), chosen.end()),
      row_of_choice(chosen.size(), -1),
      first_row(held.size + 1) {
  for (int64_t& expert : expert_of_choice) {
    if (!held.contains(expert)) expert = -1;
    if (expert >= 0) ++first_row[expert - held.begin + 1];
  }
  std::partial_sum(first_row.begin(), first_row.end(), first_row.begin());
  token_of_row.resize(rows());
  std::vector<int64_t> next_row = first_row;
  for (int64_t choice = 0; choice < std::ssize(chosen); ++choice) {
    if (expert_of_choice[choice] < 0) continue;
    row_of_choice[choice] = next_row[chosen[choice] - held.begin]++;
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
