#include "ops/cuda/recurrence.h"

#include "ops/cuda/decode_ops.h"

namespace samestep::cuda {
namespace {

bool is_trunk_alone(const SequenceTree& tree) { return tree.branch_rows.empty(); }

std::vector<DeltaRun> runs_of(const RecurrentLayout& layout) {
  std::vector<DeltaRun> runs;
  for (const SequenceTree& tree : layout) {
    const int64_t trunk = std::ssize(runs);
    runs.push_back({tree.row, tree.trunk_rows, trunk});
    for (const int64_t rows : tree.branch_rows) {
      if (rows > 0) runs.push_back({runs.back().row + runs.back().rows, rows, trunk});
    }
    runs[trunk].branches = std::ssize(runs) - trunk - 1;
  }
  return runs;
}

}  // namespace

Trunk trunk_of(const SequenceTree& tree) {
  return {tree.row, tree.trunk_rows, tree.from_slot, tree.to_slot};
}

bool supports(const RecurrentLayout& layout, const Tensor& store) {
  return !store.defined() || std::ranges::all_of(layout, is_trunk_alone);
}

UploadedRecurrence::UploadedRecurrence(const Platform& platform, const RecurrentLayout& layout,
                                       const RecurrenceOptions& options)
    : layout(layout), options(options) {
  std::vector<Trunk> first;
  std::vector<Trunk> then;
  for (const SequenceTree& tree : layout) {
    first.push_back(trunk_of(tree));
    if (options.has_store || is_trunk_alone(tree)) continue;
    first.back().to_slot = forks++;
    int64_t row = tree.row + tree.trunk_rows;
    for (const int64_t rows : tree.branch_rows)
      then.push_back({std::exchange(row, row + rows), rows, first.back().to_slot});
  }
  trunks = platform.upload(first);
  branches = platform.upload(then);
  if (!options.has_backward) return;
  scan.emplace(layout, options.taps, [&](const Tensor& host) { return platform.upload(host); });
  runs = platform.upload(runs_of(layout));
}

}  // namespace samestep::cuda
